"""Models, and the engine that runs them on recordings. No other package imports ONNX Runtime.

model.py        the `Model` protocol, and the functions that load a model
layouts.py      the preprocessing and decoding of each model family
detector.py     `Detector` and classifier.py `Classifier`: preprocessing.py, onnx_model.py, then postprocessing.py
python_model.py a user's function or object, which model_source.py finds and model_adapters.py calls
engine.py       outputs.py for each recording and perturbation: from cache.py, or by jobs.py here or on dask_backend.py
"""
