"""The places in speech and audio."""

PLACES = {
    "manifest_block": "speech.manifests.lines:_BLOCK",
    "open_recording": "speech.corpus:Corpus.clip",
    "measure_recording": "speech.corpus:Corpus.seconds",
    "decode_into_batch": "speech.decoding:DirectBatch.pending",
    "read_directly": "audio.formats:read",
    "decode_apart_from_batch": "speech.decoding:_decoded",
    "read_pcm": "audio.wav:Pcm.read_into",
    "pcm_block": "audio.wav:BLOCK",
    "fast_flac_decoder": "audio.flac:decoder",
    "mp3_piece": "audio.mp3:_PIECE",
    "seek_track": "audio.pyav:_Track._seek",
}


def index_arrays(dataset):
    index = dataset._corpus.index
    return [index.texts._bytes, index.place, index.places[0].starts, index.times["duration"]]
