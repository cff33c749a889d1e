# For diagnostic_aggregator's aggregator_node. Statuses are named "NAMESPACE/NODE: PART".
# A group with no status is stale, so delete the group of a node that you do not run.

/**:
  ros__parameters:
    path: Perception
    model:
      type: diagnostic_aggregator/GenericAnalyzer
      path: Model
      regex: ["(.*/)?(detector|classifier): .*"]
      timeout: 5.0
    monitor:
      type: diagnostic_aggregator/GenericAnalyzer
      path: Monitor
      regex: ["(.*/)?monitor: .*"]
      timeout: 5.0
    tracker:
      type: diagnostic_aggregator/GenericAnalyzer
      path: Tracker
      regex: ["(.*/)?tracker: .*"]
      timeout: 5.0
    tools:
      type: diagnostic_aggregator/GenericAnalyzer
      path: Tools
      regex: ["(.*/)?(dashboard|recorder|injector|simulator): .*"]
      timeout: 5.0
      discard_stale: true   # these nodes are optional
