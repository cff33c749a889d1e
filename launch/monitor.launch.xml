<launch>
  <!-- The monitor alone, behind anyone's detector or classifier. The calibration says which it listens to. -->
  <arg name="calibration" description="A file from sysuq calibrate"/>
  <arg name="detections" default="detections"/>
  <arg name="classification" default="classification"/>
  <arg name="camera" default="image" description="The images that the model saw"/>
  <arg name="namespace" default="" description="One for each camera. Without a leading slash, it is relative to a pushed namespace"/>
  <arg name="params" default="$(find-pkg-share sysuq_ros)/config/onboard.yaml"/>
  <arg name="use_sim_time" default="false"/>
  <arg name="check_age" default="true" description="False for a camera that stamps by another clock"/>
  <arg name="recorder" default="false" description="Record the seconds around each alarm"/>
  <arg name="recordings" default="~/sysuq-recordings" description="The recorder's output directory"/>

  <!-- It converts the arguments into parameters. Any other NAME:=VALUE or NODE.NAME:=VALUE sets a node parameter. -->
  <include file="$(find-pkg-share sysuq_ros)/launch/supervise.launch.py">
    <arg name="params" value="$(var params)"/>
    <arg name="sysuq_executable" value="monitor_node"/>
  </include>

  <node pkg="sysuq_ros" exec="monitor_node" namespace="$(var namespace)" output="screen" respawn="true" respawn_delay="1.0">
    <param from="$(var params)"/>
    <param from="$(var sysuq_parameters)/monitor_node.yaml"/>
    <remap from="detections" to="$(var detections)"/>
    <remap from="classification" to="$(var classification)"/>
    <remap from="image" to="$(var camera)"/>
  </node>

  <node pkg="sysuq_ros" exec="recorder_node" if="$(var recorder)" namespace="$(var namespace)" output="screen" respawn="true" respawn_delay="1.0">
    <param from="$(var params)"/>
    <param from="$(var sysuq_parameters)/recorder_node.yaml"/>
    <remap from="detections" to="$(var detections)"/>
    <remap from="classification" to="$(var classification)"/>
    <remap from="image" to="$(var camera)"/>
  </node>
</launch>
