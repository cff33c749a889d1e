<launch>
  <!-- A bag's camera through the onboard chain, on the bag's clock. It takes onboard.launch.xml's arguments too. -->
  <arg name="bag"/>
  <arg name="model" default="" description="A detector. By default, as in the params file"/>
  <arg name="calibration" default="" description="A file from sysuq calibrate. By default, as in the params file"/>
  <arg name="camera" default="/image_raw/compressed" description="The bag's camera topic, in full"/>
  <arg name="runway" default="/runway" description="The bag's outline topic"/>
  <arg name="topics" default="" description="Further topics to play, separated by commas, such as the outlines of zones"/>
  <arg name="rate" default="1.0"/>
  <arg name="delay" default="2" description="Seconds for DDS to connect the player to the nodes, which are active by then"/>
  <arg name="namespace" default="" description="One for each camera. Without a leading slash, it is relative to a pushed namespace"/>
  <arg name="lossless" default="true"/>
  <arg name="check_age" default="true" description="It applies only with lossless:=false"/>
  <arg name="recorder" default="false" description="Record the seconds around each alarm"/>
  <arg name="recordings" default="~/sysuq-recordings" description="The recorder's output directory"/>

  <include file="$(find-pkg-share sysuq_ros)/launch/player.launch.py">
    <arg name="bag" value="$(var bag)"/>
    <arg name="camera" value="$(var camera)"/>
    <arg name="runway" value="$(var runway)"/>
    <arg name="topics" value="$(var topics)"/>
    <arg name="rate" value="$(var rate)"/>
    <arg name="delay" value="$(var delay)"/>
    <arg name="namespace" value="$(var namespace)"/>
    <arg name="recorder" value="$(var recorder)"/>
  </include>

  <!-- With use_sim_time, the monitor neither reads nor writes its stored alarm. -->
  <include file="$(find-pkg-share sysuq_ros)/launch/onboard.launch.xml">
    <arg name="model" value="$(var model)"/>
    <arg name="calibration" value="$(var calibration)"/>
    <arg name="use_sim_time" value="true"/>
    <arg name="watchers_check_age" value="false"/>
    <arg name="check_age" value="$(var check_age)"/>
    <arg name="recorder" value="$(var recorder)"/>
    <arg name="recordings" value="$(var recordings)"/>
  </include>
</launch>
