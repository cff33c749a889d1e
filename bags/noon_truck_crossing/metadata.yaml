rosbag2_bagfile_information:
  compression_format: ''
  compression_mode: ''
  custom_data: null
  duration:
    nanoseconds: 8833333334
  files:
  - duration:
      nanoseconds: 8833333334
    message_count: 216
    path: noon_truck_crossing.db3
    starting_time:
      nanoseconds_since_epoch: 5166666666
  message_count: 216
  relative_file_paths:
  - noon_truck_crossing.db3
  ros_distro: rosbags
  starting_time:
    nanoseconds_since_epoch: 5166666666
  storage_identifier: sqlite3
  topics_with_message_count:
  - message_count: 54
    topic_metadata:
      name: /image_raw/compressed
      offered_qos_profiles: ''
      serialization_format: cdr
      type: sensor_msgs/msg/CompressedImage
      type_description_hash: 
        RIHS01_15640771531571185e2efc8a100baf923961a4d15d5569652e6cb6691e8e371a
  - message_count: 54
    topic_metadata:
      name: /detections
      offered_qos_profiles: ''
      serialization_format: cdr
      type: vision_msgs/msg/Detection2DArray
      type_description_hash: 
        RIHS01_214274120007f4a683866481336b70310268cfa107aebe9d594a6acf75bda968
  - message_count: 54
    topic_metadata:
      name: /ground_truth
      offered_qos_profiles: ''
      serialization_format: cdr
      type: vision_msgs/msg/Detection2DArray
      type_description_hash: 
        RIHS01_214274120007f4a683866481336b70310268cfa107aebe9d594a6acf75bda968
  - message_count: 54
    topic_metadata:
      name: /runway
      offered_qos_profiles: ''
      serialization_format: cdr
      type: geometry_msgs/msg/PolygonStamped
      type_description_hash: 
        RIHS01_b7cf07932f1523d4b4088075945c1a0141f7cd21da87cc940fc61652e9138b46
  version: 8
