"""llama.cpp's side of `generate.py`, which runs this under the Python of another environment.

It writes a decoder with random weights to a GGUF file, and loads it. Then for each line that it
reads it generates the tokens, one at a time from an empty cache, and prints a line.
"""

import json
import sys
import types

import gguf
import llama_cpp as llama
import numpy as np

FORMS = {"bfloat16": "BF16", "int8": "Q8_0", "4 bits": "Q4_0"}


def write(path, shape):
    writer, form = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[FORMS[shape.form]]
    writer.add_block_count(shape.layers)
    writer.add_context_length(2048)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.width // shape.head)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_rope_dimension_count(shape.head)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.words)
    writer.add_tokenizer_model("none")

    def matrix(outputs, inputs):
        w = np.random.default_rng(0).standard_normal((outputs, inputs), "f") * inputs**-0.5
        return gguf.quants.quantize(w, form), form

    width, hidden, keys = shape.width, shape.hidden, shape.key_heads * shape.head
    ones, words = (np.ones(width, "f"), None), matrix(shape.words, width)
    square, narrow, wide = matrix(width, width), matrix(keys, width), matrix(hidden, width)
    layer = dict(attn_norm=ones, attn_q=square, attn_k=narrow, attn_v=narrow, attn_output=square)
    layer |= dict(ffn_norm=ones, ffn_gate=wide, ffn_up=wide, ffn_down=matrix(width, hidden))
    tensors = dict(token_embd=words, output_norm=ones, output=words)
    tensors |= {f"blk.{i}.{name}": w for i in range(shape.layers) for name, w in layer.items()}
    for name, (data, dtype) in tensors.items():
        writer.add_tensor(f"{name}.weight", data, raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(path, settings):
    shape = types.SimpleNamespace(**json.loads(settings))
    write(path, shape)
    llama._logger.set_verbose(False)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    options = llama.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = 256, shape.threads, shape.threads
    context = model and llama.llama_init_from_model(model, options)
    if not context:
        sys.exit(f"llama.cpp could not load {path}")
    for _ in sys.stdin:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        token = (llama.llama_token * 1)(1)
        for _ in range(shape.tokens):
            if llama.llama_decode(context, llama.llama_batch_get_one(token, 1)):
                sys.exit("llama.cpp could not decode a token")
            scores = np.ctypeslib.as_array(llama.llama_get_logits(context), (shape.words,))
            token[0] = scores.argmax()
        print("done", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
