<launch>
  <!-- The simulated runway. The injector passes images unchanged until: ros2 param set /injector amount 0.08 -->
  <arg name="namespace" default="" description="One for each camera. Without a leading slash, it is relative to a pushed namespace"/>
  <arg name="rviz" default="$(eval &quot;bool(__import__('shutil').which('rviz2'))&quot;)" description="By default, where it is installed"/>
  <arg name="check_age" default="true" description="False for a camera that stamps by another clock"/>
  <arg name="recorder" default="false" description="Record the seconds around each alarm"/>
  <arg name="recordings" default="~/sysuq-recordings" description="The recorder's output directory"/>

  <include file="$(find-pkg-share sysuq_ros)/launch/onboard.launch.xml">
    <arg name="model" value="$(find-pkg-share sysuq_ros)/models/runway.onnx"/>
    <arg name="calibration" value="$(find-pkg-share sysuq_ros)/models/runway_calibration.json"/>
    <arg name="params" value="$(find-pkg-share sysuq_ros)/config/demo.yaml"/>
    <arg name="injector" value="true"/>
    <arg name="check_age" value="$(var check_age)"/>
    <arg name="recorder" value="$(var recorder)"/>
    <arg name="recordings" value="$(var recordings)"/>
  </include>

  <node pkg="sysuq_ros" exec="simulator_node" namespace="$(var namespace)" output="screen" respawn="true" respawn_delay="1.0">
    <param from="$(find-pkg-share sysuq_ros)/config/demo.yaml"/>
    <param from="$(var sysuq_parameters)/simulator_node.yaml"/>
  </node>
</launch>
