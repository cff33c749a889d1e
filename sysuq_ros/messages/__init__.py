"""Codecs for serialized ROS messages, which need no ROS install. Bag readers and nodes share them."""
