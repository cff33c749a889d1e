# A study with every setting at its default. Only `recordings` is needed. Paths are relative to this file.
#   sysuq evaluate config/study.yaml --out results

title: Detector and tracker evaluation

recordings:              # bags, videos, directories or a YOLO data.yaml; wildcards work
  - ../bags/*/
  # - path: flight_07    # an entry may carry a name, and any key of `streams` for itself
  #   tags: [night, rain]    # the report scores the recordings of each tag together
  #   group: march_03        # the recordings of one group count as one independent unit
  #   labels: flight_07_labels/gt/gt.txt

streams:                 # null: found by type and name. In paths, {recording} stands for the recording's name
  images: null           # the camera's topic
  detections: null       # the detections' topic, or their MOT or COCO results file
  detections_size: null  # their pixels, such as 640x640, if not the image's; fractions are 1x1
  detections_fit: null   # how the image was put into that size: stretch, letterbox, corner or crop
  image_size: null       # the camera's, where the recording has no images
  latency: 0             # seconds by which they are stamped after their images
  ground_truth: null     # the ground truth's topic, if it is not called ground_truth
  labels: null           # or a file, directory or zip archive of labels
  label_format: null     # their format, where it cannot be told
  labels_size: null      # their pixels, if not the image's
  split: val             # the part of a YOLO data set
  frame_index: null      # the index.csv that `sysuq frames` wrote for those labels
  tracks: {}             # your own trackers, such as {mine: /my/tracks} or {mine: results/mine}
  runway: null           # the outline's topic, if it is not called runway
  runway_polygon: null   # or a fixed outline in pixels, as [[x, y], ...]
  start: 0               # use the frames from this many seconds after the first,
  end: null              # and before this many
  before_labels: null    # use only labelled frames, and this many seconds before each
  frame_rate: null       # of an image directory, which has no stamps; 30 is assumed
  frame_id: null         # the camera to use, where one topic carries several
  bit_depth: 16          # the bits that the sensor fills of a 16-bit raw image
  replay: 1              # the pass to use, where time jumps back in a bag
  salvage: false         # use what is intact of a bag or video that is cut off

detector:
  model: null            # an ONNX file to run on the images; null uses the recorded detections
  layout: null           # null: from the model's metadata, as are the next two
  classes: null
  input_size: null       # [width, height], for a model that takes any size
  device: auto           # auto, cpu, cuda or tensorrt
  # min_score: 0.2       # a model's score threshold. If it is given, it applies to recorded detections too
  nms_iou: 0.5
  max_detections: 1000
  preprocessing: null    # native or legacy; null, here and below: as the model's maker does it
  normalization: null    # 0-1, 0-255, imagenet or inception
  channel_order: null    # rgb or bgr
  antialias: null
  multi_label: null
  batch_size: null       # the images in one run of the model

class_map: {}            # the detector's names to the labels', such as {person: pedestrian}
match_iou: 0.5           # least IoU of a match with ground truth
group_by: null           # a regular expression; recordings with the same match are one independent unit
trust_inputs: false      # go on, and allow a pass, though the inputs look misread

zones: {}                # by name, such as {dock: {polygon: [100, 200, 300, 200, 300, 350], classes: [person], min_size: 32}}
camera_pose: null        # x, y, z, roll, pitch, yaw in base_frame, for zones with `units: metres`
base_frame: base_link    # its plane z = 0 is the ground
camera_info: ""          # the CameraInfo topic, or a calibration's YAML file; by default the camera's topic
rectified: false         # whether the detector sees rectified images

requirements: []         # such as [miss_rate<0.3, vehicle.recall>0.8]; with any, the exit status is their verdict

designs: [baseline, naive, regression, histogram]
fitted: {}               # a file from `sysuq tune`, or files from `sysuq fit`, such as {histogram: histogram.json}

tracker:
  min_score: 0.1         # detections with a lower score are not tracked
  min_overlap: 0.2       # least IoU between a track and a detection with score 1; lower scores need more
  margin: 4              # pixels added around both boxes for that IoU
  max_gap: 5             # seconds between two frames that end every track
  memory: 2              # seconds in which a lost track can get its id back
  leniency: 0            # a track unseen for t seconds needs 1 + leniency t times less IoU
  reach: 6               # box sizes that a new object may move in a frame
  class_overlap: 0.7     # least IoU at which a box of another class continues a track
  duplicate_overlap: 1   # a detection with a greater IoU with a higher-scoring one of any class is ignored
  label_memory: 5        # maximum lead of a track's class in its vote, in summed scores
  label_inertia: 1       # votes against a track's class are divided by this
  box_share: 0           # the detection's weight in a reported box, beside the filter's
  measurement_noise: 0.03    # in box sizes
  low_score_noise: 8     # measurement_noise is multiplied by 1 + this (1 - score)
  acceleration_noise: 0.7    # change of speed in one second, in box sizes per second
  growth_noise: 0.1
  confirm_hits: 3        # Baseline: this many hits
  confirm_frames: 5      # in this many frames confirm,
  end_misses: 5          # and this many misses in a row end a track
  false_confirmation: 0.01   # SPRT: the two error rates behind Wald's bounds. If given, `sysuq tune` keeps to the first
  false_rejection: 0.01
  confirm_at: null       # the log ratios that confirm and end a track, in place of those bounds
  end_at: null
  hit_bonus: 0           # added to the log ratio for each hit
  confirmed_bonus: 0     # also added for each hit of a confirmed track
  duplicate_penalty: 0   # subtracted for a tentative track's hit that is nested with a higher-scoring box
  occlusion_discount: 0  # the fraction of a miss that is waived behind another confirmed track
  return_bonus: 0        # the log ratio at which a lost track starts again
  headroom: 0.5          # the log ratio is capped this far above the upper bound
  score_clip: 0.001
  miss_ratio: 0.1        # Naive: P(miss | real) / P(miss | false)
  window: 5              # Regression and Histogram: scores in the rolling window

specification:           # Analysis 1: P(cost > threshold) < alpha
  threshold: 0.4
  alpha: 0.1             # the report derives a limit on D-ECE from it; require failing_share for a verdict
  confidence: 0.95
  bin_width: 0.1         # of a track's D-ECE
  confidence_bin: 0.05   # D-ECE's own bins: the score,
  box_bin: 50            # and box centre and size in pixels (null for none)

robustness:              # Analysis 2
  sweep: true
  perturbation: brightness   # or any other in docs/reference/perturbations.md
  range: null            # [from, to]; for brightness, -100 to 100 grey levels
  samples: 11
  grid_step: null        # a 400th of the range
  seed: 0
  second: null           # for a map, such as {perturbation: fog, range: [0, 2], samples: 5}
  gamma: 0.9
  prior_mean: quadratic  # or zero
  thresholds:            # c of the sub-level sets, from Deglurkar et al. (2024); also the default requirements
    miss_rate: 0.45
    false_positive_rate: 0.11
    motp: 0.39

stress: []               # faults whose breaking points are searched, such as [fog, defocus], or all

incursions:              # scored wherever there is an outline
  warm_up: 0.5           # seconds of an empty zone that clear takes after a start or a break
  hold_score: 0.2        # from this score, a detection of the intruder holds the alert,
  hold_gap: 1            # which outlasts the last sign of it by this many seconds
  timeout: 1             # seconds between two frames, beyond which there was a break
  max_outline_age: 0.5   # seconds after which an outline is stale
  grace: 1               # seconds around an incursion in which an alert is not false

clip: null               # the name of a recording whose first frames the report plays
calibration: null        # a monitor's: it joins the advisory, and the sweep shows its worth and its blind spots

tracker_commands: {}     # your trackers as commands, such as {mine: [python3, track.py]}; see docs/own-system.md
command_timeout: 600
command_folder: .

cache:
  folder: null           # SYSUQ_CACHE, or ~/.cache/sysuq_ros/results
  max_gb: 10             # 0 switches it off
scheduler: null          # the address of a Dask scheduler
