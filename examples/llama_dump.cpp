// Runs a GGUF model in llama.cpp, and writes the input and output of each layer that has a weight.
//
//     llama_dump MODEL.gguf OUT.gguf TOKEN...
//
// A layer is named after its weight. docs/auditing.md has the recipe.

#include <ggml-backend.h>
#include <gguf.h>
#include <llama.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <string>
#include <vector>

struct Dump {
    gguf_context *file = gguf_init_empty();
    ggml_context *headers = ggml_init({1 << 26, nullptr, true});
    std::deque<std::vector<char>> values;
    std::vector<char> norm_input;

    void add(const std::string &key, const ggml_tensor *like, std::vector<char> bytes) {
        ggml_tensor *tensor = ggml_set_name(ggml_dup_tensor(headers, like), key.c_str());
        tensor->data = values.emplace_back(std::move(bytes)).data();
        gguf_add_tensor(file, tensor);
    }
};

static std::vector<char> bytes_of(const ggml_tensor *tensor) {
    std::vector<char> bytes(ggml_nbytes(tensor));
    ggml_backend_tensor_get(tensor, bytes.data(), 0, bytes.size());
    return bytes;
}

// The name of a weight's layer, or "" for any other tensor.
static std::string layer_of(const ggml_tensor *tensor) {
    std::string name = tensor ? tensor->name : "";
    size_t end = name.rfind(".weight");
    return end != std::string::npos && end + 7 == name.size() ? name.substr(0, end) : "";
}

// It is asked about each node before that runs, and called again afterwards if it says yes.
static bool visit(ggml_tensor *node, bool is_asked, void *state) {
    Dump &dump = *static_cast<Dump *>(state);
    if (is_asked) {
        // A norm may overwrite its input. The nodes before it have all run by now.
        if (node->op == GGML_OP_RMS_NORM) dump.norm_input = bytes_of(node->src[0]);
        return true;
    }
    std::string layer = layer_of(node->src[node->op == GGML_OP_MUL]);
    if (layer.empty() || node->type != GGML_TYPE_F32) return true;
    if (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_GET_ROWS) {
        if (node->op == GGML_OP_MUL_MAT && layer == "token_embd") layer = "output";
        if (ggml_is_contiguous(node->src[1]))
            dump.add(layer + ".input", node->src[1], bytes_of(node->src[1]));
    } else if (node->op != GGML_OP_MUL) {
        return true;
    } else if (dump.norm_input.size() == ggml_nbytes(node)) {
        dump.add(layer + ".input", node, dump.norm_input);
    }
    dump.add(layer + ".output", node, bytes_of(node));
    return true;
}

int main(int count, char **words) {
    if (count < 4) {
        std::fputs("usage: llama_dump MODEL.gguf OUT.gguf TOKEN...\n", stderr);
        return 2;
    }
    int length = count - 3;
    ggml_backend_load_all();
    llama_model *model = llama_model_load_from_file(words[1], llama_model_default_params());
    if (!model) return 2;
    Dump dump;
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = settings.n_ubatch = length < 64 ? 64 : length;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;  // On a CPU it sums in float16.
    settings.cb_eval = visit;
    settings.cb_eval_user_data = &dump;
    llama_context *context = llama_init_from_model(model, settings);
    if (!context) return 2;
    llama_batch batch = llama_batch_init(length, 0, 1);
    for (batch.n_tokens = 0; batch.n_tokens < length; batch.n_tokens++) {
        int at = batch.n_tokens;
        batch.token[at] = std::atoi(words[3 + at]);
        batch.pos[at] = at;
        batch.n_seq_id[at] = batch.logits[at] = 1;
        batch.seq_id[at][0] = 0;
    }
    if (llama_decode(context, batch)) return 2;
    return gguf_write_to_file(dump.file, words[2], false) ? 0 : 2;
}
