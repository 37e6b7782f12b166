"""The places in samplers, storage, the system and devices."""

PLACES = {
    "repack_slab": "cli.repack.slabs:USUAL_SLAB",
    "repack_max_slab": "cli.repack.slabs:MAX_SLAB",
    "mix_threads_from": "batching.quotas:_MANY",
    "mix_on_threads": "batching.quotas:run_all",
    "packing_attempts": "batching.pack_planner:_ATTEMPTS",
    "packing_template_samples": "batching.pack_planner:_TEMPLATE_SAMPLES",
    "packing_template_rows": "batching.pack_planner:_TEMPLATE_ROWS",
    "patches_listed_up_to": "batching.block_shuffle:_LISTED",
    "patch_plan_page": "batching.computed_plan:_PAGE",
    "patch_plan_strips": "batching.computed_plan:_STRIPS",
    "column_piece_rows": "compose.columns:_PIECE_ROWS",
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
    "mapping_limit": "storage.mapped:mapping_limit",
    "descriptor_limit": "storage.open_files:descriptor_limit",
    "attempts": "storage.remote.retrying:ATTEMPTS",
    "first_pause": "storage.remote.retrying:FIRST_PAUSE",
    "retry_clock": "storage.remote.retrying:time",
    "pause_announced_until": "storage.remote.retrying:_announced_until",
    "stall_seconds": "storage.remote.connections:STALL_SECONDS",
    "http_clock": "storage.remote.http:time",
    "idle_thread_seconds": "storage.remote.threads:IDLE_SECONDS",
    "data_cache_block": "storage.remote.mirror:BLOCK",
    "read_through_fsspec": "storage.remote.systems:FileSystems.read_into",
    "memfd_library": "system.memfd:libc",
    "core_share": "system.machine:core_share",
    "local_ranks": "system.machine:local_ranks",
    "memory_room": "system.machine:memory_room",
    "room": "system.machine:Room",
    "accelerator_for": "device.backend:accelerator_for",
    "resolve_device": "device.backend:resolve_device",
    "resolve_dataset_device": "device.dataset:resolve_device",
    "upload": "device.backend:Accelerator.upload",
    "stage": "device.lane:Copier.copy",
    "staging_threads": "device.lane:_THREADS",
    "with_class_of": "device.batches:with_class_of",
}


def misread_as_cold(rng):
    """Return a `note_batch` by which the page cache seems cold for some batches."""
    return lambda files: setattr(files, "_cold", rng.random() < 0.2)


def is_mapped(array):
    from torchdata_ext.storage import sharing

    return sharing._file_behind(array) is not None
