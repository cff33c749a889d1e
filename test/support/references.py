"""Reference MOT metrics from TrackEval, computed from files through its standard interface."""

from pathlib import Path

import trackeval


def compute_trackeval_scores(sequence_paths, tracks_directory):
    """Return the pooled metrics of `tracks_directory`/SEQUENCE.txt, by the field names of TrackingScores."""
    tracks_directory = Path(tracks_directory).absolute()
    sequence_names = [path.name for path in sequence_paths]
    dataset = trackeval.datasets.MotChallenge2DBox(
        {
            "GT_FOLDER": str(sequence_paths[0].parent),
            "TRACKERS_FOLDER": str(tracks_directory.parent),
            "TRACKERS_TO_EVAL": [tracks_directory.name],
            "TRACKER_SUB_FOLDER": "",
            "SKIP_SPLIT_FOL": True,
            "SEQ_INFO": dict.fromkeys(sequence_names),
            "PRINT_CONFIG": False,
        }
    )
    sequences = {
        name: dataset.get_preprocessed_seq_data(dataset.get_raw_seq_data(tracks_directory.name, name), "pedestrian")
        for name in sequence_names
    }
    clear, identity, hota = (
        metric.combine_sequences({name: metric.eval_sequence(sequence) for name, sequence in sequences.items()})
        for metric in (trackeval.metrics.CLEAR(), trackeval.metrics.Identity(), trackeval.metrics.HOTA())
    )
    truth_count = clear["CLR_TP"] + clear["CLR_FN"]
    return {
        "miss_rate": clear["CLR_FN"] / truth_count,
        "false_positive_rate": clear["CLR_FP"] / truth_count,
        "motp": 1 - clear["MOTP"],
        "mota": clear["MOTA"],
        "idf1": identity["IDF1"],
        "hota": hota["HOTA"].mean(),
    }
