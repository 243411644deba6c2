"""A Llama of transformers' as a GGUF file that llama.cpp runs, and the recipe's commands."""

import subprocess
from pathlib import Path

import gguf
from small_llama import interleaved

DUMPER = Path(__file__).parents[2] / "examples" / "llama_dump.cpp"


def write_gguf(path, model, permutes=True):
    """In F16, with no vocabulary, since the dumper takes the numbers of tokens."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if permutes and name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = interleaved(weight, config.head_dim)
        stored = weight.detach().half() if weight.ndim > 1 else weight.detach()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def build_dumper(prefix, path):
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    command = ["c++", "-std=c++17", DUMPER, "-o", path, *flags, "-lllama", "-lggml", "-lggml-base"]
    subprocess.run(command, check=True)
    return path


def quantise(prefix, source, path):
    command = [f"{prefix}/bin/llama-quantize", source, path, "Q4_0", "1"]
    subprocess.run(command, check=True, capture_output=True)
    return path


def dump(dumper, model, tokens):
    path = model.with_suffix(".dump.gguf")
    subprocess.run([dumper, model, path, *map(str, tokens)], check=True, capture_output=True)
    return path
