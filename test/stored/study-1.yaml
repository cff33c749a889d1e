# A study with every setting at its default. Only `recordings` is needed. Paths are relative to this file.
#   sysuq evaluate config/study.yaml --out results

title: Detector and tracker evaluation

recordings:              # bags or MOTChallenge folders; wildcards work
  - ../bags/*/
  # - path: flight_07    # an entry may carry a name, and any key of `streams` for itself
  #   labels: flight_07_labels/gt/gt.txt

streams:                 # null: found by type and name. In paths, {recording} stands for the recording's name
  images: null           # the camera's topic
  detections: null       # the detections' topic, or their file in a MOTChallenge folder
  ground_truth: null     # the ground truth's topic, if it is not called ground_truth
  labels: null           # or a label file: MOT text or COCO JSON
  frame_index: null      # the index.csv that `sysuq frames` wrote for those labels
  tracks: {}             # your own trackers, such as {mine: /my/tracks} or {mine: results/mine}
  runway: null           # the outline's topic, if it is not called runway
  runway_polygon: null   # or a fixed outline in pixels, as [[x, y], ...]
  start: 0               # use the frames from this many seconds after the first,
  end: null              # and before this many
  before_labels: null    # use only labelled frames, and this many seconds before each
  replay: 1              # the pass to use, where time jumps back in a bag
  salvage: false         # use what is intact of a bag that is cut off

detector:
  model: null            # an ONNX file to run on the images; null uses the recorded detections
  layout: null           # null: from the model's metadata, as are the next two
  classes: null
  input_size: null       # [width, height], for a model that takes any size
  device: auto           # auto, cpu, cuda or tensorrt
  min_score: 0.2
  nms_iou: 0.5
  max_detections: 1000

class_map: {}            # the detector's names to the labels', such as {person: pedestrian}
match_iou: 0.5           # least IoU of a match with ground truth

designs: [baseline, naive, regression, histogram]
fitted: {}               # files from `sysuq fit`, such as {histogram: histogram.json}; otherwise fitted here

tracker:
  min_score: 0.1         # fainter detections are not tracked
  min_overlap: 0.2       # least IoU between a track and a detection with score 1; fainter ones need more
  margin: 4              # pixels added around both boxes for that IoU
  max_gap: 5             # seconds between two frames that end every track
  memory: 2              # seconds in which a lost track can get its id back
  measurement_noise: 0.03    # in box sizes
  acceleration_noise: 0.7    # change of speed in one second, in box sizes per second
  growth_noise: 0.1
  confirm_hits: 3        # Baseline: this many hits
  confirm_frames: 5      # in this many frames confirm,
  end_misses: 5          # and this many misses in a row end a track
  false_confirmation: 0.01   # SPRT: the two error rates behind Wald's bounds
  false_rejection: 0.01
  headroom: 0.5          # the log ratio is capped this far above the upper bound
  score_clip: 0.001
  miss_ratio: 0.1        # Naive: P(miss | real) / P(miss | false)
  window: 5              # Regression and Histogram: scores in the rolling window

specification:           # Analysis 1: P(cost > threshold) < alpha
  threshold: 0.4
  alpha: 0.1             # the paper names no value: set your own
  confidence: 0.95
  bin_width: 0.1         # of a track's D-ECE
  confidence_bin: 0.05   # D-ECE's own bins: the score,
  box_bin: 50            # and box centre and size in pixels (null for none)

robustness:              # Analysis 2
  sweep: true
  perturbation: brightness   # or any other in docs/perturbations.md
  range: null            # [from, to]; for brightness, -100 to 100 grey levels
  samples: 11
  grid_step: null        # a 400th of the range
  seed: 0
  second: null           # for a map, such as {perturbation: fog, range: [0, 2], samples: 5}
  gamma: 0.9
  prior_mean: quadratic  # or zero
  thresholds:
    miss_rate: 0.45
    false_positive_rate: 0.11
    motp: 0.39

incursions:              # scored wherever there is an outline
  max_outline_age: 0.5   # seconds after which an outline is stale
  grace: 1               # seconds around an incursion in which an alert is not false

clip: null               # the name of a recording whose first frames the report plays
calibration: null        # a monitor's, to find its blind spots over the sweep

tracker_commands: {}     # your trackers as commands, such as {mine: [python3, track.py]}; see docs/own-system.md
command_timeout: 600
command_folder: .

cache:
  folder: null           # SYSUQ_CACHE, or ~/.cache/sysuq_ros/results
  max_gb: 10             # 0 switches it off
scheduler: null          # the address of a Dask scheduler
