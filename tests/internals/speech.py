"""The places in speech and audio."""

PLACES = {
    "manifest_block": "speech.manifests.text:_BLOCK",
    "open_recording": "speech.corpus:Corpus.request",
    "measure_recording": "speech.corpus:Corpus.seconds",
    "decode_into_batch": "speech.samples:DirectBatch.pending",
    "read_directly": "audio.recording:Recording.read",
    "decode_apart_from_batch": "speech.request:AudioRequest.read",
    "read_pcm": "audio.wav:PcmRecording.read_into",
    "pcm_block": "audio.wav:BLOCK",
    "fast_flac_decoder": "compat.dr_flac:library",
    "mp3_piece": "audio.mp3:_PIECE",
    "seek_track": "audio.pyav:_Track._seek",
}


def index_arrays(dataset):
    index = dataset._core.corpus.index
    return [index.texts._data, index.place, index.start, index.times["duration"]]
