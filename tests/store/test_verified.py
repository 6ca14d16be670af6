"""A bundle's files are hashed once, and then trusted for as long as they are unchanged."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store import verified
from rapidmoe.store.bundle import Bundle, write_manifest
from rapidmoe.store.manifest import Checksum

from support.launch import Launcher

LAYER = "layer-001.gguf"
DAY_S = 24 * 3600


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("RAPIDMOE_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "verified"


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "copy")


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that have been hashed."""
    names = []
    checksum_of = Checksum.of
    monkeypatch.setattr(Checksum, "of", lambda path: names.append(path.name) or checksum_of(path))
    return names


def load(folder, name=LAYER):
    return Bundle(folder).part(name)


def flip_a_bit_and_restore_the_time(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        (byte,) = file.read(1)
        file.seek(-100, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit_status(monkeypatch, **edits):
    """Makes `os.fstat` pass each named field through a function."""
    fstat = os.fstat

    def edited(fd):
        status = fstat(fd)
        fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        return SimpleNamespace(**fields | {name: edit(fields[name]) for name, edit in edits.items()})

    monkeypatch.setattr(os, "fstat", edited)


@pytest.mark.parametrize("ahead", [[], [LAYER]], ids=["then", "ahead"])
def test_a_file_is_hashed_once_and_nothing_is_written_to_the_bundle(copy, hashed, ahead):
    names = set(copy.iterdir())
    for _ in range(3):
        opened = Bundle(copy)
        opened.check_ahead(ahead)
        opened.part(LAYER)
    assert hashed == [LAYER]
    assert set(copy.iterdir()) == names


def test_what_the_processes_of_a_launch_verified_is_trusted_from_then_on(copy, hashed):
    with Launcher(copy, "--gpus", 0):
        pass
    assert all(verified.is_intact(copy / name, checksum) for name, checksum in Bundle(copy).manifest.files.items())
    assert hashed == []


def test_a_bundle_that_was_just_written_is_not_hashed_again(copy, hashed):
    manifest = Bundle(copy).manifest
    write_manifest(copy, manifest.source, manifest.source_location, manifest.origin, manifest.config, manifest.stages)
    load(copy)
    Bundle(copy).profile()
    assert sorted(hashed) == sorted(manifest.files)


def test_a_change_that_keeps_the_size_and_the_time_is_found(copy):
    load(copy)
    flip_a_bit_and_restore_the_time(copy / LAYER)
    for _ in range(2):
        with pytest.raises(RapidMoEError, match=f"{LAYER} does not match its checksum"):
            load(copy)


def test_a_replaced_file_is_hashed_again_and_no_other(copy, bundle, hashed):
    Bundle(copy).verify()
    hashed.clear()
    shutil.copy2(bundle / LAYER, copy / "new").replace(copy / LAYER)
    load(copy)
    load(copy, "layer-000.gguf")
    assert hashed == [LAYER]


def test_a_changed_checksum_in_the_manifest_is_found(copy):
    load(copy)
    manifest = copy / "manifest.json"
    manifest.write_text(manifest.read_text().replace(Bundle(copy).manifest.files[LAYER].sha256, "0" * 64))
    with pytest.raises(RapidMoEError, match=f"{LAYER} does not match its checksum"):
        load(copy)


def test_it_is_the_file_behind_a_link_that_is_trusted(copy, tmp_path, hashed):
    snapshots = [tmp_path / "first", tmp_path / "second"]
    for snapshot in snapshots:
        snapshot.mkdir()
        for blob in copy.iterdir():
            (snapshot / blob.name).symlink_to(blob)
        load(snapshot)
    assert hashed == [LAYER]
    flip_a_bit_and_restore_the_time(copy / LAYER)
    with pytest.raises(RapidMoEError, match=f"{LAYER} does not match its checksum"):
        load(snapshots[0])


def test_a_reboot_that_renumbers_devices_costs_no_hashing(copy, hashed, monkeypatch):
    load(copy)
    edit_status(monkeypatch, st_dev=lambda number: number + 1)
    load(copy)
    assert hashed == [LAYER]


def test_a_file_that_is_written_while_it_is_hashed_is_not_recorded(copy, records, monkeypatch):
    checksum_of = Checksum.of

    def hash_and_then_write(path):
        checksum = checksum_of(path)
        flip_a_bit_and_restore_the_time(path)
        return checksum

    with monkeypatch.context() as patch:
        patch.setattr(Checksum, "of", hash_and_then_write)
        load(copy)
    assert not records.exists()
    with pytest.raises(RapidMoEError, match=f"{LAYER} does not match its checksum"):
        load(copy)


@pytest.mark.parametrize("tick_ns", [1_000_000, 10_000_000, 10**9, 2 * 10**9])
@pytest.mark.parametrize("disk_ahead_ns", [0, 3600 * 10**9])
def test_a_write_just_after_the_hashing_is_found_however_coarse_the_disks_clock(
    tmp_path, monkeypatch, tick_ns, disk_ahead_ns
):
    """Time passes only in `sleep` here, so without one, both writes would fall within the same tick."""
    clock = SimpleNamespace(now_ns=1_700_000_000_510_000_000, written_ns=0)
    path = tmp_path / "file"

    def write(data):
        path.write_bytes(data)
        clock.written_ns = (clock.now_ns + disk_ahead_ns) // tick_ns * tick_ns

    def sleep(seconds):
        assert seconds < 3
        clock.now_ns += round(seconds * 1e9)

    monkeypatch.setattr(verified, "time", SimpleNamespace(time=time.time, time_ns=lambda: clock.now_ns, sleep=sleep))
    edit_status(monkeypatch, st_mtime_ns=lambda _: clock.written_ns, st_ctime_ns=lambda _: clock.written_ns)
    write(b"good")
    expected = Checksum.of(path)
    assert verified.is_intact(path, expected)
    write(b"evil")
    assert not verified.is_intact(path, expected)


def test_verify_reads_every_file_and_withdraws_the_trust_in_one_that_has_rotted(copy, hashed, monkeypatch):
    edit_status(monkeypatch, st_ctime_ns=lambda _: 1)
    opened = Bundle(copy)
    opened.verify()
    opened.verify()
    assert sorted(hashed) == sorted(2 * [*opened.manifest.files])

    flip_a_bit_and_restore_the_time(copy / LAYER)
    opened.part(LAYER)  # Nothing shows that it has changed.
    for read in (opened.verify, lambda: load(copy)):
        with pytest.raises(RapidMoEError, match=f"{LAYER} does not match its checksum"):
            read()


def test_many_may_verify_at_once(copy, hashed, caplog):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: Bundle(copy).verify(), range(4)))
    hashed.clear()
    load(copy)
    assert hashed == []
    assert not caplog.records


def test_without_a_place_for_records_each_launch_hashes_and_one_warning_says_so(copy, records, hashed, caplog):
    records.parent.mkdir()
    records.write_text("This is no folder.")
    for _ in range(2):
        opened = Bundle(copy)
        opened.part(LAYER)
        opened.part(LAYER)
    assert hashed == [LAYER, LAYER]
    (warning,) = caplog.messages
    assert str(records) in warning


def test_records_that_nothing_has_used_for_months_are_removed(copy, records, hashed):
    load(copy)
    deleted_long_ago = records / "old"
    deleted_lately = records / "recent"
    deleted_long_ago.touch()
    for record in records.iterdir():
        os.utime(record, (0, time.time() - 100 * DAY_S))
    deleted_lately.touch()
    os.utime(deleted_lately, (0, time.time() - 60 * DAY_S))

    verified._remove_unused.cache_clear()  # What follows stands for a new process.
    load(copy)
    load(copy, "layer-000.gguf")
    load(copy)
    assert not deleted_long_ago.exists()
    assert deleted_lately.exists()
    assert hashed == [LAYER, "layer-000.gguf"]
