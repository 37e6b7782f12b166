"""The places in HDF5."""

PLACES = {
    "scan_file": "hdf5.index.scan:Scan.run",
    "list_chunks": "hdf5.index.chunk_index:ChunkIndex._fill",
    "gather_rows": "hdf5.samples.frame:Frame.read",
    "read_run": "hdf5.samples.frame:Frame.read_run",
    "one_read_bytes": "hdf5.read.direct:_ONE_READ",
    "decode_chunk": "hdf5.read.codecs:Pipeline.undo",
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
}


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


def index_arrays(dataset):
    frame = dataset._frame
    return [frame.sources.text, frame.index.parts[0].offset, frame.fields[0].table.readers[0].index.offsets]
