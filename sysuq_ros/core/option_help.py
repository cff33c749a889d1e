"""The description of each option that flags, Python keywords, study files and node parameters share.

This module imports nothing, so that `sysuq COMMAND --help` does not load NumPy or the settings models.
"""

OPTION_HELP = {
    # Images
    "images": "The image topic, if the bag has several.",
    "frame_rate": "The frame rate in Hz of an image directory (30 by default), or of scores without timestamps.",
    "frame_id": "The camera's frame_id, if one topic carries several cameras.",
    "bit_depth": "The number of bits that the sensor uses in a 16-bit image.",
    "split": "The split of a YOLO dataset (val by default).",
    "replay": "The pass to use, counted from 1, if time jumps back in a bag.",
    "salvage": "Use the intact part of a truncated bag or video.",
    # Time range
    "start": "Use the frames from this many seconds after the first frame.",
    "end": "Use the frames before this many seconds after the first frame.",
    "before_labels": "Use only the labelled frames, and this many seconds before each.",
    # Recorded detections and tracks
    "detections": "The detection topic, or a MOT or COCO results file.",
    "detections_size": "The size that detection coordinates refer to, such as 640x640, if not the image's. "
    "Normalized coordinates are 1x1.",
    "detections_fit": "How the image was resized to that size: stretch, letterbox, corner (padded) or crop.",
    "image_size": "The camera's image size, if no image is available.",
    "latency": "The seconds by which detection stamps lag image stamps.",
    "tracks": "External trackers to score, by name: a topic, a MOT file or a directory of MOT files.",
    # Labels
    "ground_truth": "The ground-truth topic, if its name is not ground_truth.",
    "labels": "A label file, directory or zip archive, where {recording} stands for the recording's name; "
    "or a key in an .npz file.",
    "frame_index": "The index.csv that `sysuq frames` wrote for the labelled images.",
    "label_format": "The label format, if it cannot be detected.",
    "labels_size": "The size that label coordinates refer to, if not the image's. Normalized coordinates are 1x1.",
    "runway": "The topic of the runway outline, if its name is not runway.",
    "runway_polygon": "A fixed runway outline in pixels, instead of a topic.",
    # Zones
    "zones": "The zones by name, each with a polygon or a topic, and optionally units, classes and min_size.",
    "camera_pose": "The camera's x, y, z, roll, pitch and yaw in the base frame, in metres and radians (REP 103).",
    "base_frame": "The vehicle's frame, whose plane z = 0 is the ground.",
    "camera_info": "The CameraInfo topic, if it is not the camera's, or a calibration's YAML file.",
    "rectified": "The detector sees rectified images, as on image_rect.",
    # Model
    "model": "A detector to run on the images: an ONNX file, or a Python model as package.module:name.",
    "layout": "The model's input and output layout, such as yolov8 or detr. By default, from its metadata.",
    "classes": "The model's class names. By default, from its metadata or from the messages.",
    "input_size": "The input width and height of a model with dynamic shapes. By default, from its metadata or "
    "its layout.",
    "preprocessing": "native, as in the model family's own code, or legacy, as in release 0.2.0. By default, that of "
    "the calibration or fitted file, or else native.",
    "normalization": "The values that the model's input takes: 0-1, 0-255, imagenet or inception (-1 to 1). "
    "By default, from its graph or its layout.",
    "channel_order": "The channel order that the model's input takes: rgb or bgr. By default, from its graph or its "
    "layout.",
    "antialias": "Whether images are resized with antialiasing. By default, from the layout.",
    "multi_label": "Whether an anchor or query gives a box for each class over the score threshold, and not only for "
    "its best. By default, from the layout.",
    "batch_size": "The images per call, for an ONNX model with a dynamic batch (1 by default) or a Python model with "
    "predict_batch (8).",
    "device": "The inference device: auto, cpu, cuda or tensorrt.",
    "min_score": "The score threshold: detections with a lower score are dropped. The default is 0.2 for a "
    "model, and 0 for recorded detections.",
    "nms_iou": "Of two boxes of one class with a higher IoU, the one with the lower score is suppressed.",
    "max_detections": "The maximum number of detections per frame.",
    # Dataset
    "class_map": "Maps the detector's class names to the labels' class names.",
    "match_iou": "The minimum IoU of a match with the ground truth.",
    "group_by": "A regular expression. Recordings or images whose name or path gives the same match count as one "
    "group.",
    "trust_inputs": "Continue, and allow a pass, even if the inputs fail the sanity checks.",
    "allow_commands": "Run the commands in the study file, and import the Python model that it names.",
    "scheduler": "The address of a Dask scheduler, whose workers run the model.",
    # Evaluation
    "alpha": "The failure probability from which the report derives a limit on D-ECE (0.1 by default). For a "
    "verdict on it, require failing_share.",
    "calibration": "A monitor calibration, to test whether the monitor warns before the detector fails.",
    "clip": "The name of a recording whose first frames the report plays.",
    # Monitor
    "error_rate": "The rate at which a prediction set may exclude the true class.",
    "method": "The conformal method: aps, lac or raps.",
    "temperature_scaling": "Fit a temperature on a quarter of the samples first.",
    "channels": "The channels that may raise the alarm.",
    "set_size_limit": "The limit on the mean prediction set size. By default, derived from the false-alarm budget.",
    "spoilt_frames": "The maximum number of perturbed frames that train the health model: 6,000 with a health map, "
    "and 28,000 without. Fewer are faster, and detect less.",
}
