# The driving study, at its defaults: the values of Deglurkar et al. (2024), where given. Paths are relative to this file.
#   sysuq evaluate config/driving.yaml --out driving                               generated traffic
#   sysuq evaluate config/driving.yaml SCENES --model predictor.onnx --out driving   recorded scenes
system: driving

scenes: null             # a directory (see docs/reference/experiments.md); null generates traffic
split: val
generated: 40            # scenes
model: null              # from `sysuq train predictor`; null is the one trained on generated traffic
device: auto
any_ego: true            # every moving vehicle takes its turn as the ego

avoidance: 2             # the agent-avoiding planner weighs collisions by exp(avoidance * sigma)
iterations: 5            # of the controller

threshold: 0.02          # Analysis 1: P(cost > threshold) < alpha
alpha: 0.1
good_error: 1.5          # metres of ADE
close_range: 5           # metres

holistic_limit: 0.05     # Analysis 2
safety_limit: 0.02
acceleration_error: [-5, 5]
turn_rate_error: [-3.141592653589793, 3.141592653589793]
search: {evaluations: 35, initial: 15, acquisition: mile, prior_mean: zero, gamma: 0.9, grid: [500, 419], seed: 0}
