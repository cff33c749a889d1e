# A ground robot with two zones, for the tracker and for twist_mux. Copy this file, and give it as params:=FILE.
# In a list, write every number with a decimal point: ROS rejects a list that mixes 1 and 1.5.

/**/detector:
  ros__parameters:
    model: detector.onnx

/**/monitor:
  ros__parameters:
    calibration: calibration.json

/**/tracker:
  ros__parameters:
    class_map: [person=person, cart=cart]
    base_frame: base_link                         # its plane z = 0 must be the ground
    camera_pose: [0.2, 0.0, 1.1, 0.0, 0.2, 0.0]   # x, y, z, roll, pitch, yaw; a positive pitch looks down
    zones: [caution, stop]
    caution:
      polygon: [0.0, -1.5, 6.0, -1.5, 6.0, 1.5, 0.0, 1.5]   # x forward, y left
      units: metres
      classes: [person]
    stop:
      polygon: [0.0, -0.8, 2.5, -0.8, 2.5, 0.8, 0.0, 0.8]
      units: metres

/**/twist_mux:
  ros__parameters:
    topics:
      autonomy: {topic: cmd_vel_autonomy, timeout: 0.5, priority: 10}
      operator: {topic: cmd_vel_operator, timeout: 0.5, priority: 30}
    locks:
      caution: {topic: zones/caution/incursion, timeout: 0.5, priority: 20}   # blocks autonomy
      stop: {topic: zones/stop/incursion, timeout: 0.5, priority: 50}         # blocks the operator too
