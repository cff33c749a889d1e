# Parameters of the onboard chain, at their defaults. Copy this file, and give it as params:=FILE.
# `ros2 param describe NODE NAME` explains each. An empty string means no value. A launch argument overrides this file.

/**/injector:
  ros__parameters:
    kind: gaussian_noise
    amount: 0.0

/**/detector:
  ros__parameters:
    layout: ""          # from the model's metadata, as are the classes
    classes: ""
    device: auto
    threads: 0
    min_score: 0.2
    timeout: 1.0

/**/tracker:            # and any key of `tracker` in study.yaml
  ros__parameters:
    design: ""          # the fitted file's, or else naive
    fitted: ""          # a file from `sysuq tune` or `sysuq fit`
    class_map: ""
    advisory: true      # false if there are no zones
    zones: ""           # names, each with its own section: see ground_robot.yaml
    camera_pose: ""     # for zones in metres, and for tracks_3d
    warm_up: 0.5
    hold_score: 0.2
    hold_gap: 1.0
    timeout: 1.0

/**/monitor:
  ros__parameters:
    use_images: true
    latch: false
    timeout: 1.0

/**/dashboard:
  ros__parameters:
    width: 960
    rate: 10.0

/**/recorder:
  ros__parameters:
    before: 10.0
    after: 5.0
    max_memory_mb: 512
    max_disk_mb: 10000
    delete_oldest: false
    on_incursion: false
