"""Writes the float32 logits that libllama gives for some token ids. llama_cpp.py runs it, with a file of JSON.

The structures are those of build 9222's llama.h and mtmd.h.
"""

import ctypes
import json
import sys
from ctypes import POINTER, addressof, byref, c_bool, c_char_p, c_float, c_int8, c_int32, c_size_t, c_void_p
from pathlib import Path


def _fields(*runs):
    return [(name, kind) for kind, names in runs for name in names.split()]


class ModelParameters(ctypes.Structure):
    _fields_ = _fields(
        (c_void_p, "devices tensor_buft_overrides"),
        (c_int32, "n_gpu_layers split_mode main_gpu"),
        (c_void_p, "tensor_split progress_callback progress_callback_user_data kv_overrides"),
        (c_bool, "vocab_only use_mmap use_direct_io use_mlock check_tensors use_extra_bufts no_host no_alloc"),
    )


class ContextParameters(ctypes.Structure):
    _fields_ = _fields(
        (c_int32, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_threads n_threads_batch"),
        (c_int32, "ctx_type rope_scaling_type pooling_type attention_type flash_attn_type"),
        (c_float, "rope_freq_base rope_freq_scale yarn_ext_factor yarn_attn_factor yarn_beta_fast yarn_beta_slow"),
        (c_int32, "yarn_orig_ctx"),
        (c_float, "defrag_thold"),
        (c_void_p, "cb_eval cb_eval_user_data"),
        (c_int32, "type_k type_v"),
        (c_void_p, "abort_callback abort_callback_data"),
        (c_bool, "embeddings offload_kqv no_perf op_offload swa_full kv_unified"),
        (c_void_p, "samplers"),
        (c_size_t, "n_samplers"),
    )


class Batch(ctypes.Structure):
    _fields_ = _fields((c_int32, "n_tokens"), (c_void_p, "token embd pos n_seq_id seq_id logits"))


class PictureParameters(ctypes.Structure):
    _fields_ = _fields(
        (c_bool, "use_gpu print_timings"),
        (c_int32, "n_threads"),
        (c_void_p, "image_marker media_marker"),
        (c_int32, "flash_attn_type"),
        (c_bool, "warmup"),
        (c_int32, "image_min_tokens image_max_tokens"),
        (c_void_p, "cb_eval cb_eval_user_data"),
    )


class Text(ctypes.Structure):
    _fields_ = _fields((c_char_p, "text"), (c_bool, "add_special parse_special"))


def caller(path):
    library = ctypes.CDLL(path)

    def call(name, result, *arguments):
        function = getattr(library, name)
        function.restype = result
        returned = function(*arguments)
        return c_void_p(returned) if result is c_void_p else returned

    return call


def show_picture(request, model, context):
    """Feeds the prompt's chunks to the context, and gives the next position. Saves their ids and the tower's output."""
    call, out = caller(request["library"]), Path(request["out"])
    settings = call("mtmd_context_params_default", PictureParameters)
    settings.use_gpu, settings.warmup, settings.n_threads, settings.flash_attn_type = True, False, 1, 0  # see ON_BLAS
    settings.image_min_tokens = 1  # or a small picture is enlarged
    tower = call("mtmd_init_from_file", c_void_p, request["projector"].encode(), model, settings)
    assert tower, "llama.cpp did not load the projector"
    bitmap = call("mtmd_helper_bitmap_init_from_file", c_void_p, tower, request["file"].encode())
    chunks, text = call("mtmd_input_chunks_init", c_void_p), Text(request["prompt"].encode(), False, True)
    assert call("mtmd_tokenize", c_int32, tower, chunks, byref(text), byref(bitmap), c_size_t(1)) == 0
    position, ids, embeddings = c_int32(0), [], b""
    for number in range(call("mtmd_input_chunks_size", c_size_t, chunks)):
        chunk = call("mtmd_input_chunks_get", c_void_p, chunks, c_size_t(number))
        count = call("mtmd_input_chunk_get_n_tokens", c_size_t, chunk)
        fed = tower, context, chunk, position.value, 0, request["context"], False, byref(position)
        assert call("mtmd_helper_eval_chunk_single", c_int32, *fed) == 0, "llama.cpp did not decode the prompt"
        if call("mtmd_input_chunk_get_type", c_int32, chunk):
            width = call("llama_model_n_embd_inp", c_int32, model)
            embeddings += ctypes.string_at(call("mtmd_get_output_embd", c_void_p, tower), 4 * count * width)
            ids += [None] * count
        else:
            ids += call("mtmd_input_chunk_get_tokens_text", POINTER(c_int32), chunk, byref(c_size_t()))[:count]
    out.with_suffix(".json").write_text(json.dumps(ids))
    out.write_bytes(embeddings)
    return position.value


def main(request):
    call, ids, picture = caller(request["library"]), request["ids"], request.get("picture")
    call("llama_backend_init", None)
    loading = call("llama_model_default_params", ModelParameters)
    loading.n_gpu_layers, loading.check_tensors = 0, True
    model = call("llama_model_load_from_file", c_void_p, c_char_p(request["model"].encode()), loading)
    assert model, "llama.cpp did not load the file"
    running = call("llama_context_default_params", ContextParameters)
    running.n_ctx = running.n_batch = running.n_ubatch = picture["context"] if picture else len(ids)
    running.n_threads = running.n_threads_batch = 1
    running.flash_attn_type = running.type_k = running.type_v = 0  # off, and float32
    context = call("llama_init_from_model", c_void_p, model, running)
    assert context, "llama.cpp made no context"
    start, row = show_picture(picture, model, context) if picture else 0, c_int32 * len(ids)
    tokens, places, wanted = row(*ids), row(*range(start, start + len(ids))), (c_int8 * len(ids))(*[1] * len(ids))
    batch = Batch(n_tokens=len(ids), token=addressof(tokens), pos=addressof(places), logits=addressof(wanted))
    assert call("llama_decode", c_int32, context, batch) == 0, "llama.cpp did not decode the ids"
    vocabulary = call("llama_vocab_n_tokens", c_int32, call("llama_model_get_vocab", c_void_p, model))
    logits = call("llama_get_logits", c_void_p, context)
    Path(request["out"]).write_bytes(ctypes.string_at(logits, 4 * len(ids) * vocabulary))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
