rosbag2_bagfile_information:
  compression_format: ''
  compression_mode: ''
  custom_data: null
  duration:
    nanoseconds: 833333333
  files:
  - duration:
      nanoseconds: 833333333
    message_count: 18
    path: tracks.db3
    starting_time:
      nanoseconds_since_epoch: 3500000000
  message_count: 18
  relative_file_paths:
  - tracks.db3
  ros_distro: rosbags
  starting_time:
    nanoseconds_since_epoch: 3500000000
  storage_identifier: sqlite3
  topics_with_message_count:
  - message_count: 6
    topic_metadata:
      name: /detections
      offered_qos_profiles: ''
      serialization_format: cdr
      type: vision_msgs/msg/Detection2DArray
      type_description_hash: 
        RIHS01_214274120007f4a683866481336b70310268cfa107aebe9d594a6acf75bda968
  - message_count: 6
    topic_metadata:
      name: /tracks
      offered_qos_profiles: ''
      serialization_format: cdr
      type: vision_msgs/msg/Detection2DArray
      type_description_hash: 
        RIHS01_214274120007f4a683866481336b70310268cfa107aebe9d594a6acf75bda968
  - message_count: 6
    topic_metadata:
      name: /probationary_tracks
      offered_qos_profiles: ''
      serialization_format: cdr
      type: vision_msgs/msg/Detection2DArray
      type_description_hash: 
        RIHS01_214274120007f4a683866481336b70310268cfa107aebe9d594a6acf75bda968
  version: 8
