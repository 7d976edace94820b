"""A tiny random Whisper with a tokenizer of bytes, and sounds to give it."""

import io

import av
import numpy as np
import tokenizers
import torch
import transformers

RATE = 16000
POSITIONS = 100  # A window of two seconds.
CONTEXT = 48
CONTROL_TOKENS = ["endoftext", "startoftranscript", "en", "de", "zh", "translate", "transcribe", "startofprev"]
CONTROL_TOKENS += ["nospeech", "notimestamps"]
IDS = {name: 256 + n for n, name in enumerate(CONTROL_TOKENS)}
FIRST_TIMESTAMP = IDS["notimestamps"] + 1
VOCABULARY = FIRST_TIMESTAMP + POSITIONS + 1


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([f"<|{name}|>" for name in CONTROL_TOKENS])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def generation_config(is_multilingual=True):
    languages = {
        "lang_to_id": {f"<|{code}|>": IDS[code] for code in ("en", "de", "zh")},
        "task_to_id": {task: IDS[task] for task in ("translate", "transcribe")},
    }
    return transformers.GenerationConfig(
        decoder_start_token_id=IDS["startoftranscript"],
        eos_token_id=IDS["endoftext"],
        pad_token_id=IDS["endoftext"],
        prev_sot_token_id=IDS["startofprev"],
        no_timestamps_token_id=IDS["notimestamps"],
        suppress_tokens=[1, 2, *range(IDS["startoftranscript"], IDS["notimestamps"])],
        begin_suppress_tokens=[220, IDS["endoftext"]],
        max_initial_timestamp_index=10,
        max_length=CONTEXT,
        alignment_heads=[[0, 1], [1, 0]],
        is_multilingual=is_multilingual,
        **(languages if is_multilingual else {}),
    )


def tiny_whisper(mels=80, is_multilingual=True):
    """Its weights are large, so that its tokens depend on the sound and are seldom near a tie."""
    torch.manual_seed(0)
    config = transformers.WhisperConfig(
        vocab_size=VOCABULARY,
        num_mel_bins=mels,
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        max_source_positions=POSITIONS,
        max_target_positions=CONTEXT,
        decoder_start_token_id=IDS["startoftranscript"],
        bos_token_id=IDS["endoftext"],
        eos_token_id=IDS["endoftext"],
        pad_token_id=IDS["endoftext"],
        init_std=0.4,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = generation_config(is_multilingual)
    return model


def features_of(samples, mels=80):
    extractor = transformers.WhisperFeatureExtractor(feature_size=mels, chunk_length=POSITIONS // 50)
    return extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features


def tone(seconds, rate=RATE, pitch=440):
    return (0.5 * np.sin(np.arange(round(seconds * rate)) * (2 * np.pi * pitch / rate))).astype(np.float32)


def babble(seconds, seed=0):
    """Make tones of random pitches, each a tenth of a second long, over a little noise."""
    random = np.random.default_rng(seed)
    tones = np.concatenate([tone(0.1, pitch=x) for x in random.uniform(100, 4000, round(seconds * 10))])
    return tones + random.normal(0, 0.01, len(tones)).astype(np.float32)


def sound_file(samples, form="wav", codec="pcm_f32le", rate=RATE, layout="mono"):
    """Encode samples as a file's bytes, with the same sound in each channel."""
    file = io.BytesIO()
    with av.open(file, "w", format=form) as container:
        track = container.add_stream(codec, rate=rate, layout=layout)
        container.start_encoding()
        if len(samples):
            frame = av.AudioFrame.from_ndarray(np.repeat(samples, track.layout.nb_channels)[None], "flt", layout)
            frame.sample_rate = rate
            frame.pts = 0
            container.mux(track.encode(frame))
        container.mux(track.encode(None))
    return file.getvalue()
