"""Read serialized messages from ROS 1 and ROS 2 bags, without modifying the files or using their type definitions."""

import bz2
import io
import re
import shutil
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import yaml
import zstandard

from sysuq_ros.core.errors import InputError, summarize_error
from sysuq_ros.core.files import mark_as_input, read_text
from sysuq_ros.core.temporary_directories import create_temporary_directory
from sysuq_ros.recordings.source import CorruptionLog

ZSTD_SIGNATURE = b"\x28\xb5\x2f\xfd"  # no CDR message starts with these bytes
SPLIT_FILE_PATTERN = re.compile(r"(.*?)(?:_(\d+))?\.(?:db3|mcap)(?:\.zstd)?")  # base name and split index

ROS1_SIGNATURE = b"#ROSBAG V2.0\n"
ROS1_OP_MESSAGE = b"\x02"
ROS1_OP_CHUNK = b"\x05"
ROS1_OP_CONNECTION = b"\x07"
ROS1_MAX_RECORD_BYTES = 1 << 30


class TopicInfo(NamedTuple):
    message_type: str  # as stored: ROS 1 types have no "/msg"
    is_ros1: bool


class Storage(Protocol):
    """One file of a bag."""

    topics: dict[str, TopicInfo]
    declared_counts: dict[str, int]  # message counts from the file's index, by topic
    is_finalized: bool  # the writer closed the file, and it is complete

    def read_messages(self, topics: Collection[str]) -> Iterator[tuple[str, bytes]]:
        """Yield the topic and bytes of each message in recording order. Raise an exception at corrupt data."""


class Bag:
    """The files of one bag. Message counts are verified against the declared counts.

    Corruption raises InputError. With `salvage`, the intact part is read and `collect_warnings` reports the rest.
    """

    def __init__(self, path: Path, salvage: bool = False) -> None:
        self.path = path
        self._corruption = CorruptionLog(path, salvage)
        self._temporary_directory: tempfile.TemporaryDirectory[str] | None = None
        self.files, metadata_counts = self._read_file_list() if path.is_dir() else ([path], Counter[str]())
        mark_as_input(*self.files)
        self._storages = [storage for file in self.files if (storage := self._open_storage(file))]
        self.topics = {name: topic for storage in self._storages for name, topic in storage.topics.items()}
        storage_counts = sum((Counter(storage.declared_counts) for storage in self._storages), Counter[str]())
        self._declared_counts = metadata_counts | storage_counts
        for name in self._declared_counts.keys() - self.topics.keys():
            self._corruption.report(f"it declares messages on {name}, but no file contains that topic")

    def read_messages(self, topics: Collection[str]) -> Iterator[tuple[str, bytes]]:
        """Yield the topic and the decompressed bytes of each message on `topics`, in recording order."""
        counts = dict.fromkeys(topics, 0)
        decompressor = zstandard.ZstdDecompressor()
        for storage in self._storages:
            try:
                for topic, data in storage.read_messages(topics):
                    if data[:4] == ZSTD_SIGNATURE and not self.topics[topic].is_ros1:
                        data = decompressor.decompressobj().decompress(data)
                    counts[topic] += 1
                    yield topic, data
            except Exception as error:  # the storage libraries have no common exception type
                self._corruption.report(f"reading failed ({summarize_error(error)})")
        for topic, count in counts.items():
            if count < (declared_count := self._declared_counts[topic]):
                self._corruption.report(f"it declares {declared_count} messages on {topic} but contains {count}")

    def read_topic(self, topic: str) -> Iterator[bytes]:
        return (data for _, data in self.read_messages([topic]))

    def collect_warnings(self) -> list[str]:
        """Return a warning for each corruption found so far."""
        return self._corruption.collect_warnings()

    def list_existing_files(self) -> list[Path]:
        return [file for file in self.files if file.exists()]

    def list_topics(self, message_types: Sequence[str]) -> list[str]:
        """Return the sorted topics of `message_types`, in their ROS 1 or ROS 2 spelling."""
        spellings = {*message_types, *(message_type.replace("/msg/", "/") for message_type in message_types)}
        return sorted(name for name, topic in self.topics.items() if topic.message_type in spellings)

    def find_topic(
        self,
        message_types: Sequence[str],
        option: str,
        requested: str | None,
        default_name: str = "",
        excluded: Collection[str] = (),
    ) -> str | None:
        """Return the topic `requested` by `option`, or else the one named `default_name`, or else the only one.

        The defaults never select an `excluded` topic. Raise InputError if the request fails or the choice is ambiguous.
        """
        topics = self.list_topics(message_types)
        if requested:
            for topic in topics:
                if topic.strip("/") == requested.strip("/"):
                    return topic
            package = message_types[0].split("/")[0]
            type_names = " or ".join(name.split("/")[-1] for name in message_types if name.startswith(package))
            raise InputError(
                f"{self.path} has no {type_names} topic '{requested}' (it has: {', '.join(topics) or 'none'}): "
                f"check {option}"
            )
        topics = [topic for topic in topics if topic not in excluded]
        topics = [topic for topic in topics if has_base_name(topic, default_name)] or topics
        if len(topics) > 1:
            raise InputError(
                f"{self.path} has several candidate topics ({', '.join(topics)}): choose one with {option}"
            )
        return topics[0] if topics else None

    def _read_file_list(self) -> tuple[list[Path], Counter[str]]:
        """Return the storage files and message counts in metadata.yaml. Without it, list the numbered split files."""
        metadata_path = self.path / "metadata.yaml"
        counts = Counter[str]()
        if metadata_path.exists():
            try:
                metadata = yaml.safe_load(read_text(metadata_path))["rosbag2_bagfile_information"]
                for entry in metadata["topics_with_message_count"] or ():
                    counts[entry["topic_metadata"]["name"]] += entry["message_count"]
                return [self.path / Path(name).name for name in metadata["relative_file_paths"]], +counts
            except (yaml.YAMLError, KeyError, TypeError):
                self._corruption.report("its metadata.yaml cannot be parsed")
        splits = sorted(
            (int(match[2] or 0), match[1], file)
            for file in self.path.iterdir()
            if (match := SPLIT_FILE_PATTERN.fullmatch(file.name))
        )
        is_consecutive = len(splits) == 1 or [index for index, _, _ in splits] == list(range(len(splits)))
        if len({base_name for _, base_name, _ in splits}) != 1 or not is_consecutive:
            raise InputError(
                f"{self.path} is not one recording (no metadata.yaml, seqinfo.ini, images or numbered bag files): "
                f"if it contains several, give {self.path}/*"
            )
        return [file for _, _, file in splits], counts

    def _open_storage(self, file: Path) -> Storage | None:
        suffix = Path(file.name.removesuffix(".zstd").removesuffix(".active")).suffix.lower()
        if suffix not in STORAGE_BY_SUFFIX:
            raise InputError(
                f"{file} is not a recording: give a bag (directory, .mcap, .db3, .bag), a video, an image directory, "
                "a MOTChallenge sequence or a YOLO data.yaml"
            )
        try:
            storage = STORAGE_BY_SUFFIX[suffix](self._decompress_file(file) if file.suffix == ".zstd" else file)
        except Exception as error:  # the storage libraries have no common exception type
            if len(self.files) == 1:
                raise InputError(
                    f"{file} cannot be opened as a bag ({summarize_error(error)}): check that the copy is complete"
                ) from None
            self._corruption.report(f"{file.name} cannot be opened ({summarize_error(error)})")
            return None
        if not storage.is_finalized:
            self._corruption.report(f"{file.name} was not closed, as after a power loss")
        return storage

    def _decompress_file(self, file: Path) -> Path:
        self._temporary_directory = self._temporary_directory or create_temporary_directory()
        output_path = Path(self._temporary_directory.name) / file.stem
        with file.open("rb") as compressed, output_path.open("wb") as output:
            zstandard.ZstdDecompressor().copy_stream(compressed, output)
        return output_path


def has_base_name(topic: str, *names: str) -> bool:
    """Return whether `topic` is one of `names`, ignoring its namespace and a /compressed suffix."""
    return topic.removesuffix("/compressed").rsplit("/", 1)[-1] in names


class SqliteStorage:
    def __init__(self, path: Path) -> None:
        journals = [path.with_name(path.name + suffix) for suffix in ("-wal", "-journal")]
        journals = [journal for journal in journals if journal.exists() and journal.stat().st_size]
        self._uri = f"{path.resolve().as_uri()}?immutable=1"
        if journals:  # applying a journal modifies the database, so use a copy
            self._temporary_directory = create_temporary_directory()
            directory = Path(self._temporary_directory.name)
            copies = [shutil.copyfile(file, directory / file.name) for file in (path, *journals)]
            self._uri = copies[0].as_uri()
        with closing(self._connect()) as database:
            rows = database.execute("SELECT id, name, type FROM topics").fetchall()
        self._topic_by_id = {topic_id: name for topic_id, name, _ in rows}
        self.topics = {name: TopicInfo(message_type, False) for _, name, message_type in rows}
        self.declared_counts: dict[str, int] = {}
        self.is_finalized = not journals and path.stat().st_size >= _read_sqlite_declared_size(path)

    def read_messages(self, topics: Collection[str]) -> Iterator[tuple[str, bytes]]:
        topic_ids = [topic_id for topic_id, name in self._topic_by_id.items() if name in topics]
        query = f"SELECT topic_id, data FROM messages WHERE topic_id IN ({','.join('?' * len(topic_ids))}) ORDER BY id"
        with closing(self._connect()) as database:
            for topic_id, data in database.execute(query, topic_ids):
                yield self._topic_by_id[topic_id], data

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._uri, uri=True, check_same_thread=False)
        database.execute("PRAGMA writable_schema = ON")  # lets SQLite read a file that is shorter than declared
        return database


def _read_sqlite_declared_size(path: Path) -> int:
    """Return the file size in bytes according to the database header, where a page size of 1 means 65536."""
    with path.open("rb") as file:
        header = file.read(32)
    page_size = int.from_bytes(header[16:18], "big")
    page_count = int.from_bytes(header[28:32], "big")
    return page_count * (65536 if page_size == 1 else page_size)


class McapStorage:
    def __init__(self, path: Path) -> None:
        from mcap.reader import SeekingReader

        self._path = path
        self.topics = dict[str, TopicInfo]()
        self.declared_counts = dict[str, int]()
        with path.open("rb") as file:
            magic = file.read(8)
            file.seek(-len(magic), io.SEEK_END)
            self.is_finalized = file.read(8) == magic
            file.seek(0)
            reader = SeekingReader(file)
            summary = reader.get_summary() if self.is_finalized else None
        self._is_indexed = bool(summary and summary.chunk_indexes and summary.channels)
        if summary and summary.statistics:
            for channel_id, count in summary.statistics.channel_message_counts.items():
                if channel := summary.channels.get(channel_id):
                    self.declared_counts[channel.topic] = self.declared_counts.get(channel.topic, 0) + count
        if summary and self._is_indexed:
            for channel in summary.channels.values():
                schema = summary.schemas.get(channel.schema_id)
                self.topics[channel.topic] = TopicInfo(
                    schema.name if schema else "", channel.message_encoding == "ros1"
                )
            return
        try:
            list(self._scan_messages(()))
        except Exception:  # the library has no common exception type for a truncated file
            self.is_finalized = False

    def read_messages(self, topics: Collection[str]) -> Iterator[tuple[str, bytes]]:
        from mcap.reader import SeekingReader

        if not self._is_indexed:
            yield from self._scan_messages(topics)
            return
        with self._path.open("rb") as file:
            for _, channel, message in SeekingReader(file, validate_crcs=True).iter_messages(topics):
                yield channel.topic, message.data

    def _scan_messages(self, topics: Collection[str]) -> Iterator[tuple[str, bytes]]:
        """Read a file without an index sequentially, and add each channel to `self.topics`."""
        from mcap.records import Channel, Message, Schema
        from mcap.stream_reader import StreamReader

        type_by_schema_id = {0: ""}
        topic_by_channel_id = {}
        with self._path.open("rb") as file:
            for record in StreamReader(file, validate_crcs=True).records:
                if isinstance(record, Schema):
                    type_by_schema_id[record.id] = record.name
                elif isinstance(record, Channel):
                    topic_by_channel_id[record.id] = record.topic
                    is_ros1 = record.message_encoding == "ros1"
                    self.topics[record.topic] = TopicInfo(type_by_schema_id[record.schema_id], is_ros1)
                elif isinstance(record, Message) and topic_by_channel_id[record.channel_id] in topics:
                    yield topic_by_channel_id[record.channel_id], record.data


class Ros1Storage:
    def __init__(self, path: Path) -> None:
        from rosbags.rosbag1 import Reader, ReaderError

        self._path = path
        self.is_finalized = True
        self.declared_counts = dict[str, int]()
        try:
            with Reader(path) as reader:
                self.topics = {
                    connection.topic: TopicInfo(connection.msgtype.replace("/msg/", "/"), True)
                    for connection in reader.connections
                }
                self.declared_counts = {name: topic.msgcount for name, topic in reader.topics.items()}
        except ReaderError:
            self.is_finalized = False
            self.topics = {name: TopicInfo(message_type, True) for name, message_type, _ in _scan_ros1_bag(path)}

    def read_messages(self, topics: Collection[str]) -> Iterator[tuple[str, bytes]]:
        from rosbags.rosbag1 import Reader

        if not self.is_finalized:
            yield from ((name, data) for name, _, data in _scan_ros1_bag(self._path) if name in topics)
            return
        with Reader(self._path) as reader:
            connections = [connection for connection in reader.connections if connection.topic in topics]
            if connections:  # rosbags reads every connection if the list is empty
                for connection, _, data in reader.messages(connections):
                    yield connection.topic, data


def _scan_ros1_bag(path: Path) -> Iterator[tuple[str, str, bytes]]:
    """Yield the topic, type and bytes of each complete message in a ROS 1 bag without an index."""
    connections = {}
    with path.open("rb") as file:
        if file.read(len(ROS1_SIGNATURE)) != ROS1_SIGNATURE:
            raise ValueError("the ROS 1 bag signature is missing")
        for fields, data in _iter_ros1_records(file):
            if fields.get(b"op") == ROS1_OP_CONNECTION:
                connections[fields[b"conn"]] = fields[b"topic"].decode(), _parse_ros1_header(data)[b"type"].decode()
            elif fields.get(b"op") == ROS1_OP_MESSAGE:
                yield *connections[fields[b"conn"]], data


def _iter_ros1_records(file: BinaryIO) -> Iterator[tuple[dict[bytes, bytes], bytes]]:
    """Yield the header fields and data of each record, including the records inside chunks."""
    import lz4.frame

    while header := _read_length_prefixed(file):
        fields = _parse_ros1_header(header)
        if fields.get(b"op") == ROS1_OP_CHUNK and fields[b"compression"] == b"none":
            file.read(4)  # the chunk length may be unwritten; its records follow directly
        elif (data := _read_length_prefixed(file)) is None:
            return
        elif fields.get(b"op") == ROS1_OP_CHUNK:
            decompress = bz2.decompress if fields[b"compression"] == b"bz2" else lz4.frame.decompress
            yield from _iter_ros1_records(io.BytesIO(decompress(data) if data else b""))
        else:
            yield fields, data


def _parse_ros1_header(header: bytes) -> dict[bytes, bytes]:
    file = io.BytesIO(header)
    return dict(field.partition(b"=")[::2] for field in iter(lambda: _read_length_prefixed(file), None))


def _read_length_prefixed(file: BinaryIO) -> bytes | None:
    """Read a 32-bit length and that many bytes. Return None if the file ends first."""
    prefix = file.read(4)
    size = int.from_bytes(prefix, "little")
    if len(prefix) < 4 or size > ROS1_MAX_RECORD_BYTES:
        return None
    data = file.read(size)
    return data if len(data) == size else None


STORAGE_BY_SUFFIX: dict[str, type[SqliteStorage | McapStorage | Ros1Storage]] = {
    ".db3": SqliteStorage,
    ".mcap": McapStorage,
    ".bag": Ros1Storage,
}
