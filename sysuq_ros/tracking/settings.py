"""The settings of all tracker types."""

from math import log

from pydantic import Field, model_validator

from sysuq_ros.core.settings import Settings

MAX_WINDOW = 100


class TrackerSettings(Settings):
    """The settings of a `Tracker`. Each parameter is a field, whose description is in `model_fields`.

    Example:
        >>> tracker = Tracker("baseline", settings=TrackerSettings(confirm_hits=1))
        >>> tracker.update([[10, 20, 50, 80]], [0.9], 0.0).confirmed.tolist()
        [True]
    """

    min_score: float = Field(0.1, ge=0, le=1, description="Detections below this score are not tracked.")
    min_overlap: float = Field(0.2, gt=0, le=0.35, description="Minimum IoU of a track and a detection with score 1.")
    margin: float = Field(4.0, ge=0, description="Padding of boxes for that IoU, in pixels, so that tiny ones overlap.")
    max_gap: float = Field(5.0, gt=0, description="A longer interval between two frames, in seconds, ends all tracks.")
    memory: float = Field(2.0, ge=0, le=60, description="Seconds for which a lost track can be re-identified.")
    leniency: float = Field(0.0, ge=0, description="After t s without a hit, min_overlap is divided by 1 + leniency t.")
    reach: float = Field(6.0, ge=0, le=100, description="Maximum motion of a new object per frame, in box sizes.")
    class_overlap: float = Field(0.7, gt=0, description="Minimum IoU of a track and a detection of another class.")
    duplicate_overlap: float = Field(
        1.0, gt=0, le=1, description="A detection with a greater IoU with a higher-scoring one of any class is ignored."
    )
    label_memory: float = Field(5.0, gt=0, description="Maximum lead of a track's class in its vote, in summed scores.")
    label_inertia: float = Field(1.0, ge=1, description="Votes against a track's class are divided by this.")

    measurement_noise: float = Field(0.03, gt=0, description="Standard deviation of a box with score 1, in box sizes.")
    low_score_noise: float = Field(8.0, ge=0, description="measurement_noise is multiplied by 1 + this (1 - score).")
    acceleration_noise: float = Field(0.7, gt=0, description="Change of a box's speed in 1 s, in box sizes per s.")
    growth_noise: float = Field(0.1, gt=0, description="Change of a box's growth rate in 1 s, in box sizes per s.")
    box_share: float = Field(
        0.0, ge=0, le=1, description="Weight of the detection in a reported box. The rest is the filter's estimate."
    )

    confirm_hits: int = Field(3, ge=1, description="Baseline: this many hits in confirm_frames confirm a track.")
    confirm_frames: int = Field(5, ge=1, le=50, description="Baseline: see confirm_hits.")
    end_misses: int = Field(5, ge=1, description="Baseline: this many consecutive misses end a track.")

    false_confirmation: float = Field(0.01, gt=0, lt=1, description="SPRT: Wald's rate of confirmed false tracks.")
    false_rejection: float = Field(0.01, gt=0, lt=0.5, description="SPRT: Wald's rate of rejected real tracks.")
    confirm_at: float | None = Field(None, description="SPRT: the log ratio that confirms. Overrides Wald's bound.")
    end_at: float | None = Field(None, description="SPRT: the log ratio that ends a track. Overrides Wald's bound.")
    hit_bonus: float = Field(0.0, description="SPRT: added to the log ratio for each hit.")
    confirmed_bonus: float = Field(0.0, ge=0, description="SPRT: also added for each hit of a confirmed track.")
    duplicate_penalty: float = Field(
        0.0, ge=0, description="SPRT: subtracted for a tentative track's hit that is nested with a higher-scoring box."
    )
    occlusion_discount: float = Field(
        0.0, ge=0, lt=1, description="SPRT: the fraction of a miss that is waived behind another confirmed track."
    )
    return_bonus: float = Field(0.0, ge=0, description="SPRT: the initial log ratio of a re-identified track.")
    headroom: float = Field(0.5, ge=0, description="SPRT: the log ratio is capped this far above the upper bound.")
    score_clip: float = Field(0.001, gt=0, lt=0.5, description="SPRT: scores are clipped this far from 0 and 1.")
    miss_ratio: float = Field(0.1, gt=0, lt=1, description="Naive: P(miss | real) / P(miss | false).")
    window: int = Field(5, ge=1, le=MAX_WINDOW, description="Regression, Histogram: length of the score window.")

    @model_validator(mode="after")
    def _validate_thresholds(self) -> "TrackerSettings":
        if self.confirm_hits > self.confirm_frames:
            raise ValueError(
                f"confirm_hits is {self.confirm_hits} and confirm_frames is {self.confirm_frames}, "
                "so no track can be confirmed: lower confirm_hits"
            )
        if self.confirm_at is None and self.false_confirmation >= 0.5:
            raise ValueError(f"false_confirmation is {self.false_confirmation:g}: Wald's bounds need a value below 0.5")
        lower_bound, upper_bound = self.bounds
        if not lower_bound < 0 < upper_bound:
            raise ValueError(
                f"end_at is {lower_bound:g} and confirm_at is {upper_bound:g}, but a track's log ratio starts at 0: "
                "set end_at below 0 and confirm_at above 0"
            )
        return self

    @property
    def bounds(self) -> tuple[float, float]:
        """The log-likelihood ratios at which the SPRT ends and confirms a track. By default they are Wald's."""
        alpha, beta = self.false_confirmation, self.false_rejection
        lower_bound = log(beta / (1 - alpha)) if self.end_at is None else self.end_at
        upper_bound = log((1 - beta) / alpha) if self.confirm_at is None else self.confirm_at
        return lower_bound, upper_bound
