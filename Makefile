# ONNX Runtime has no build for Python 3.15 yet. A ROS distribution's own, older Python works too.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
VEHICLE_PYTHON ?= $(PYTHON)
VENV ?= .venv
ROS_VENV ?= .venv-ros
PEERS ?= .venv-bench
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
ROS_PIP := $(ROS_VENV)/bin/python -m pip install --quiet --constraint constraints.txt

export ROS_AUTOMATIC_DISCOVERY_RANGE := LOCALHOST

# Beside another job, OpenMP's idle threads would spin, and make training ten times slower.
test test-offline test-long: export OMP_WAIT_POLICY := PASSIVE

.PHONY: demo live install test test-offline test-long test-ros lint docs bench

demo: install
	$(BIN)/sysuq demo --out sysuq-demo --overwrite

live: $(ROS_VENV)/.installed
	$(ROS_VENV)/bin/python scripts/live.py sysuq-live.mp4

install: $(VENV)/.compiled

# With two jobs, the long tests start when the nodes' are done.
test: test-offline test-ros test-long

LONG := test/evaluation/test_monitor_real_video.py test/manual

test-offline: $(VENV)/.test-tools
	$(BIN)/python -m pytest --ignore test/nodes --ignore test/ros $(addprefix --ignore ,$(LONG))

test-long: $(VENV)/.test-tools
	$(BIN)/python -m pytest $(LONG)

# With the versions of a ROS install on VEHICLE_PYTHON: the nodes, and the code whose behavior depends on NumPy's version.
test-ros: $(ROS_VENV)/.test-tools
	$(ROS_VENV)/bin/python -m pytest test/nodes test/ros test/messages test/inference/test_detector.py \
	    test/evaluation/test_evaluator.py::test_sweep_finds_failure_range_of_known_detector

lint: $(VENV)/.test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy test/api/typed_usage.py
	$(BIN)/lint-imports --no-logo

docs: install
	$(BIN)/python scripts/api_page.py > docs/reference/api.md

# ROWS names groups of rows, as in `make bench ROWS="noise sets"`.
bench: $(PEERS)/.installed $(ROS_VENV)/.installed
	PYTHONPATH=$(PEERS) ROS_PYTHON=$(ROS_VENV)/bin/python $(BIN)/python -m benchmarks.peers $(ROWS)

# A folder beside the test environment, so that torch is not installed twice and no test sees a peer.
$(PEERS)/.installed: benchmarks/requirements.txt | $(VENV)/.test-tools
	$(PIP) --no-deps --upgrade --target $(PEERS) --requirement benchmarks/requirements.txt
	touch $@

$(VENV)/.compiled: $(VENV)/.installed
	$(BIN)/sysuq compile
	touch $@

$(VENV)/.installed: setup.py
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade pip
	$(PIP) --editable .
	touch $@

# Tests import few of these packages' modules, so none is byte-compiled ahead. The second line's packages ask for
# the OpenCV build with a GUI, which would replace the headless one.
$(VENV)/.test-tools: $(VENV)/.installed test/requirements.txt
	$(PIP) --no-compile --requirement test/requirements.txt
	$(PIP) --no-compile --no-deps trackeval==1.3.0 'ultralytics==8.4.*' 'rfdetr==1.14.*' 'supervision==0.34.*'
	$(BIN)/sysuq compile
	touch $@

$(ROS_VENV)/.installed: setup.py constraints.txt scripts/ros-wheels.txt
	$(VEHICLE_PYTHON) -m venv $(ROS_VENV)
	$(ROS_PIP) --upgrade pip
	$(ROS_PIP) --editable . --requirement scripts/ros-wheels.txt
	$(ROS_VENV)/bin/python scripts/build_messages.py vision_msgs
	touch $@

$(ROS_VENV)/.test-tools: $(ROS_VENV)/.installed
	$(ROS_PIP) pytest hypothesis
	$(ROS_VENV)/bin/python scripts/build_messages.py yolo_msgs
	touch $@
