"""ROS 2 nodes: thin shells over what the evaluator uses, and the only package that imports rclpy."""
