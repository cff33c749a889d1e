<launch>
  <!-- Detector, monitor and tracker in one process, on your camera and model. -->
  <arg name="camera" default="image_raw" description="An Image or CompressedImage topic"/>
  <arg name="model" default="" description="A detector. By default, as in the params file"/>
  <arg name="calibration" default="" description="A file from sysuq calibrate. By default, as in the params file"/>
  <arg name="runway" default="runway" description="The outline's topic, if there is a runway"/>
  <arg name="namespace" default="" description="One for each camera. Without a leading slash, it is relative to a pushed namespace"/>
  <arg name="params" default="$(find-pkg-share sysuq_ros)/config/onboard.yaml" description="All other parameters"/>
  <arg name="advisory" default="" description="False if there are no zones. By default, as in the params file"/>
  <arg name="injector" default="false" description="Put the perturbation injector in front"/>
  <arg name="lossless" default="false" description="Drop no frame, however slow the model"/>
  <arg name="use_sim_time" default="false"/>
  <arg name="check_age" default="true" description="False for a camera that stamps by another clock"/>
  <arg name="watchers_check_age" default="$(var check_age)" description="The same, for the dashboard and the recorder"/>
  <arg name="recorder" default="false" description="Record the seconds around each alarm"/>
  <arg name="recordings" default="~/sysuq-recordings" description="The recorder's output directory"/>
  <arg name="rviz" default="false"/>
  <arg name="rviz_config" default="$(find-pkg-share sysuq_ros)/config/dashboard.rviz" description="ground_robot.rviz, beside it, shows zones and tracks in metres"/>

  <!-- It converts the arguments into parameters. Any other NAME:=VALUE or NODE.NAME:=VALUE sets a node parameter. -->
  <include file="$(find-pkg-share sysuq_ros)/launch/supervise.launch.py">
    <arg name="params" value="$(var params)"/>
    <arg name="sysuq_executable" value="pipeline"/>
  </include>

  <let name="sysuq_input" value="image"/>
  <let name="sysuq_input" value="image_raw" if="$(var injector)"/>

  <node pkg="sysuq_ros" exec="pipeline" namespace="$(var namespace)" output="screen" respawn="true" respawn_delay="1.0">
    <param from="$(var params)"/>
    <param from="$(var sysuq_parameters)/pipeline.yaml"/>
    <env name="SYSUQ_EXPECTED_FRAME_COUNT" value="$(var sysuq_frame_count 0)"/>
    <remap from="$(var sysuq_input)" to="$(var camera)"/>
    <remap from="runway" to="$(var runway)"/>
    <remap from="camera_info" to="$(var sysuq_camera_info)"/>
  </node>

  <!-- In a process of its own, so that it can show when the monitor has died. -->
  <node pkg="sysuq_ros" exec="dashboard_node" namespace="$(var namespace)" output="screen" respawn="true" respawn_delay="1.0">
    <param from="$(var params)"/>
    <param from="$(var sysuq_parameters)/dashboard_node.yaml"/>
    <remap from="$(var sysuq_input)" to="$(var camera)"/>
  </node>

  <!-- In a process of its own, so that it outlives a crash of the pipeline, and a slow disk blocks nothing else. -->
  <node pkg="sysuq_ros" exec="recorder_node" if="$(var recorder)" namespace="$(var namespace)" output="screen" respawn="true" respawn_delay="1.0">
    <param from="$(var params)"/>
    <param from="$(var sysuq_parameters)/recorder_node.yaml"/>
    <remap from="$(var sysuq_input)" to="$(var camera)"/>
    <remap from="runway" to="$(var runway)"/>
    <remap from="camera_info" to="$(var sysuq_camera_info)"/>
  </node>

  <group if="$(var rviz)">
    <node pkg="tf2_ros" exec="static_transform_publisher" namespace="$(var namespace)" args="--frame-id dashboard --child-frame-id dashboard_charts"/>
    <node pkg="rviz2" exec="rviz2" namespace="$(var namespace)" args="-d $(var rviz_config)"/>
  </group>
</launch>
