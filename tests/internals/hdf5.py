"""The places in HDF5."""

PLACES = {
    "scan_file": "hdf5.scan.file_scan:FileScan.run",
    "list_chunks": "hdf5.scan.chunk_index:ChunkIndex._fill",
    "gather_rows": "hdf5.samples.sample_reader:SampleReader.read",
    "read_run": "hdf5.samples.sample_reader:SampleReader.read_run",
    "one_read_bytes": "hdf5.stores.base:ONE_READ",
    "decode_chunk": "hdf5.stores.codecs:FilterPipeline.undo",
    "decode_bands": "hdf5.stores.decoders:DirectDecoder.read_bands",
    "decode_patch_chunks": "hdf5.stores.decoders:DirectDecoder.read_chunks",
    "decode_through_h5py": "hdf5.stores.decoders:chunk_through_h5py",
    "decode_threads": "hdf5.stores.decoders:threads_to_spare",
    "decode_on_threads": "hdf5.stores.decoders:run_all",
    "list_whole_from": "hdf5.readers.per_source:_WORTH_LISTING",
    "near_boxes": "hdf5.stores.boxes:_NEAR",
    "strided_gap": "hdf5.stores.strided:_GAP",
    "strided_span": "hdf5.stores.strided:_SPAN",
    "boxes_at_once": "hdf5.stores.base:_BOXES",
    "many_cache_keys": "hdf5.stores.cache:_MANY_KEYS",
    "cache_scratch_bytes": "hdf5.stores.cache:_SCRATCH_BYTES",
    "statistics_piece": "hdf5.samples.used_rows:PIECE_VALUES",
    "statistics_reduced": "compose.statistics:_REDUCED_VALUES",
}


def read_paths(dataset):
    """Return how an HDF5 dataset's files are read."""
    readers = dataset._sample_reader.readers
    return {_read_path(store) for reader in readers for store in reader.stores.by_layout.values()}


def _read_path(store):
    if getattr(store, "_may_have_extents", False):
        return "Extents"
    return {
        ("PlainStore", False): "Contiguous",
        ("PlainStore", True): "PlainChunk",
        ("ChunkStore", True): "Compressed",
        ("ChunkStore", False): "H5pyChunk",
        ("H5pyStore", False): "H5py",
    }[type(store).__name__, store.chunk_index is not None]


def reads_rows_in_place(dataset):
    """Return for each layout of the first key whether virtual or external rows are read without
    h5py.
    """
    return [
        bool(store.extents(0).each)
        for store in dataset._sample_reader.readers[0].stores.by_layout.values()
    ]


def list_chunks(dataset):
    """Do what a loader does before it starts its workers."""
    dataset._sample_reader.list_chunks()


def hdf5_cache_bytes(dataset, name):
    return (
        dataset._sample_reader.index.files.h5_dataset(0, name, None, 0)
        .id.get_access_plist()
        .get_chunk_cache()[1]
    )


def chunks_of(dataset, indices):
    """Return the number of the tile of chunks that each of these patches is in."""
    return dataset._storage_blocks().tiling.tiles_of(indices)


def index_arrays(dataset):
    sample_reader = dataset._sample_reader
    return [
        sample_reader.sources._groups._data,
        sample_reader.index.columns[0].offset,
        sample_reader.readers[0].stores.by_layout[0].chunk_index.offsets,
    ]
