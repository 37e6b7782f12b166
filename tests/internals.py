"""The one way in for tests of behaviour, which otherwise use only public names.

Some behaviour needs a limit lowered, so that small inputs take the path of large ones. Some needs a step watched or
broken. Each such place has a name here that says what it means, so a change to the package changes only this file.
Tests of pure units are in `units` and `kernels`, and import what they test.
"""

import dataclasses
import pkgutil
import sys
import time

PLACES = {
    # Samplers
    "mix_threads_from": "batching.quotas:_MANY",
    "mix_on_threads": "batching.quotas:run_all",
    "patches_listed_up_to": "batching.block_shuffle:_LISTED",
    "patch_plan_page": "batching.computed_plan:_PAGE",
    "patch_plan_strips": "batching.computed_plan:_STRIPS",
    # HDF5
    "column_piece_rows": "compose.columns:_PIECE_ROWS",
    "scan_file": "hdf5.index.scan:Scan.run",
    "list_chunks": "hdf5.index.chunk_index:ChunkIndex._fill",
    "gather_rows": "hdf5.samples.frame:Frame.read",
    "read_run": "hdf5.samples.runs:Runs.read",
    "one_read_bytes": "hdf5.read.direct:_ONE_READ",
    "decode_chunk": "hdf5.read.codecs:Pipeline.undo",
    "decode_small_chunks": "hdf5.read.codecs:Pipeline.undo_all",
    "decode_bands": "hdf5.read.compressed:CompressedReader.read_bands",
    "decode_patch_chunks": "hdf5.read.compressed:CompressedReader._load",
    "decode_through_h5py": "hdf5.read.compressed:chunk_through_h5py",
    "decode_threads": "hdf5.read.compressed:threads_to_spare",
    "decode_on_threads": "hdf5.read.compressed:run_all",
    "near_boxes": "hdf5.read.boxes:_NEAR",
    "strided_gap": "hdf5.read.strided:_GAP",
    "strided_span": "hdf5.read.strided:_SPAN",
    "boxes_at_once": "hdf5.read.reader:_BOXES",
    "many_cache_keys": "hdf5.read.slots:_MANY_KEYS",
    "cache_scratch_bytes": "hdf5.read.slots:_SCRATCH_BYTES",
    # Speech
    "manifest_block": "speech.manifests.lines:_BLOCK",
    "open_recording": "speech.corpus:Corpus.clip",
    "measure_recording": "speech.corpus:Corpus.seconds",
    "find_plain_wavs": "speech.plain_wavs:PlainWavs.find",
    "decode_into_batch": "speech.decoding:DirectBatch.pending",
    "read_directly": "audio.clips:read",
    "decode_apart_from_batch": "speech.decoding:_decoded",
    "read_pcm": "audio.pcm:Pcm.read_into",
    "pcm_block": "audio.pcm:BLOCK",
    "fast_flac_decoder": "audio.flac:decoder",
    "mp3_piece": "audio.mp3:_PIECE",
    "seek_track": "audio.pyav:_Track._seek",
    # Storage
    "store_index_after": "storage.indexing:WORTH_SECONDS",
    "index_source": "storage.indexing:Indexer._watched",
    "code_digest": "storage.indexing:code_digest",
    "write_index": "storage.entries:Draft.pieces",
    "map_index_from": "storage.entries:_MAPPED_FROM",
    "fork_scans_after": "storage.forking:WORTH_SECONDS",
    "scan_trial_seconds": "storage.forking:TRIAL_SECONDS",
    "scan_processes": "storage.forking:threads_to_spare",
    "cold_batches": "storage.fileset:_COLD_BATCHES",
    "note_batch": "storage.fileset:FileSet.note_batch",
    "memory_for_maps": "storage.fileset:memory_limit",
    "attempts": "storage.remote.retrying:ATTEMPTS",
    "first_pause": "storage.remote.retrying:FIRST_PAUSE",
    "retry_clock": "storage.remote.retrying:time",
    "pause_announced_until": "storage.remote.retrying:_announced_until",
    "stall_seconds": "storage.remote.connections:STALL_SECONDS",
    "http_clock": "storage.remote.http:time",
    "idle_thread_seconds": "storage.remote.threads:IDLE_SECONDS",
    "data_cache_block": "storage.remote.mirror:BLOCK",
    "read_through_fsspec": "storage.remote.systems:FileSystems.read_into",
    # The loader
    "cheap_state_seconds": "loader.user_state:_CHEAP_SECONDS",
    "wait_per_state_cost": "loader.user_state:_WAIT_PER_COST",
    "most_replayed": "loader.worker.stream_progress:_MOST_REPLAYED",
    "encode_state": "loader.resume.stored:State.encode",
    "checksum_order": "loader.order.feed:_checksum",
    "check_order_is_plain": "loader.order.feed:is_plain",
    "batch_is_cheap": "loader.iterator:is_cheap",
    "unpack_batch": "loader.iterator:decoded",
    "send_message": "loader.transport.channel:Channel.send",
    "most_mapped_batches": "loader.transport.slabs:_MAX_LEASES",
    "segments_as_on_windows": "loader.transport.segments:_WINDOWS",
    "memfd_library": "system.memfd:libc",
    "start_worker": "loader.engine.processes:WorkerProcess",
    "selector": "loader.engine.processes:_Selector",
    "health_check_seconds": "loader.engine.processes:TICK",
    "tune": "loader.tuning.policy:decide",
    "quick_epoch_seconds": "loader.tuning.tuner:_QUICK",
    "core_share": "system.machine:core_share",
    "local_ranks": "system.machine:local_ranks",
    "memory_room": "system.machine:memory_room",
    "room": "system.machine:Room",
    "oom_kills": "diagnostics.system:oom_kills",
    "vary_start_method": "loader.failures.diagnose:_Inquiry._vary",
    # Devices
    "accelerator_for": "device.backend:accelerator_for",
    "resolve_device": "device.backend:resolve_device",
    "resolve_dataset_device": "device.dataset:resolve_device",
    "upload": "device.backend:Accelerator.upload",
    "stage": "device.staging:Copier.copy",
    "staging_threads": "device.staging:_THREADS",
    "dressed_as": "device.leaves:dressed_as",
}


@dataclasses.dataclass
class Call:
    arguments: tuple
    result: object = None


def get(name):
    return pkgutil.resolve_name(f"torchdata_ext.{PLACES[name]}")


def replace(monkeypatch, **values):
    """A script has no `monkeypatch`, and passes None to replace for good."""
    for name, value in values.items():
        get(name)  # It must exist.
        module, _, path = PLACES[name].partition(":")
        owner, _, attribute = path.rpartition(".")
        owner = pkgutil.resolve_name(f"torchdata_ext.{module}:{owner}")
        (setattr if monkeypatch is None else monkeypatch.setattr)(owner, attribute, value)


def spy(monkeypatch, name):
    """Return a list that gets each call of this function."""
    calls, function = [], get(name)

    def noting(*arguments):
        calls.append(call := Call(arguments))
        call.result = function(*arguments)
        return call.result

    replace(monkeypatch, **{name: noting})
    return calls


def read_paths(dataset):
    """Return how an HDF5 dataset's files are read."""
    return {type(reader).__name__ for field in dataset._frame.fields for reader in field.table.readers.values()}


def reads_rows_in_place(dataset):
    """Return for each layout of the first key whether virtual or external rows are read without h5py."""
    return [bool(reader.stretches(0)[0]) for reader in dataset._frame.fields[0].table.readers.values()]


def list_chunks(dataset):
    """Do what a loader does before it starts its workers."""
    dataset._frame.list_chunks()


def hdf5_cache_bytes(dataset, name):
    return dataset._frame.index.files.h5_dataset(0, name, None, 0).id.get_access_plist().get_chunk_cache()[1]


def chunks_of(dataset, indices):
    """Return the number of the tile of chunks that each of these patches is in."""
    return dataset._storage_blocks().tiling.tiles_of(indices)


def mapped_index_arrays(speech, groups):
    """Return for each large array of these two datasets' indexes whether it lies in a mapped file."""
    from torchdata_ext.storage import sharing

    index, frame = speech._corpus.index, groups._frame
    arrays = [index.texts._bytes, index.place, index.places[0].starts, index.times["duration"]]
    arrays += [frame.sources.text, frame.index.parts[0].offset, frame.fields[0].table.readers[0].index.offsets]
    return [sharing._file_behind(one) is not None for one in arrays]


def in_our_engine():
    """Return whether our loader, and not torch's, is running the caller."""
    from torchdata_ext.loader.worker.fetcher import Fetcher

    frame = sys._getframe()
    while frame and frame.f_code is not Fetcher.fetch.__code__:
        frame = frame.f_back
    return frame is not None


def resize(loader, workers, depth=2, wait=True):
    """Do what the tuning policy would, to a running loader whose policy is switched off."""
    from torchdata_ext.loader.books import books_of
    from torchdata_ext.loader.tuning.policy import Plan, Setting

    running = books_of(loader).tuner
    running._plan, running._is_settled, running._next_look = Plan(Setting(workers, depth)), False, 0
    (engine := running.engine).resize(workers, depth)
    while not engine.settle():
        if not wait or engine.workers == workers:
            break
        time.sleep(0.002)


def chooses_read_ahead(loader):
    from torchdata_ext.loader.books import books_of

    return books_of(loader).default_depth


def misread_as_cold(rng):
    """Return a `note_batch` by which the page cache seems cold for some batches."""
    return lambda files: setattr(files, "_cold", rng.random() < 0.2)
