"""What reading a file found, besides its examples."""

from dataclasses import dataclass, field


@dataclass
class Notes:
    """It is plain JSON data. Places, such as "line 7", do not name the file."""

    labels: dict[str, str] = field(default_factory=dict)  # label -> its first place, in the targets' order
    counts: dict[str, int] = field(default_factory=dict)  # label -> how often it stands there
    skipped: dict[str, int] = field(default_factory=dict)  # reason -> rows
    first_skipped: dict[str, str] = field(default_factory=dict)  # reason -> place
    doubts: list[str] = field(default_factory=list)  # each starts with its place

    def skip(self, reason: str, place: str, rows: int = 1) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + rows
        self.first_skipped.setdefault(reason, place)
