/**/simulator:
  ros__parameters:
    landings: [noon_truck_crossing, morning_jet_crossing, overcast_truck_stopped]

/**/detector:
  ros__parameters:
    device: cpu
    threads: 1

/**/tracker:
  ros__parameters:
    fitted: package://sysuq_ros/models/runway_tuned.json

/**/dashboard:
  ros__parameters:
    history: 150
