/* llama.cpp's embeddings behind two functions, for benchmarks/embeddings.py. */
#include <stdlib.h>
#include <string.h>

#include "llama.h"

enum { MOST_TOKENS = 512, MOST_TEXTS = 64 };

static void silent(enum ggml_log_level level, const char *text, void *data) {}

struct llama_context *open_model(const char *path, int threads, int flash_attention) {
    llama_log_set(silent, NULL);
    llama_backend_init();
    struct llama_context_params params = llama_context_default_params();
    params.embeddings = params.kv_unified = true;
    params.n_ctx = params.n_batch = params.n_ubatch = MOST_TOKENS;
    params.n_seq_max = MOST_TEXTS;
    params.n_threads = params.n_threads_batch = threads;
    params.flash_attn_type = flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    return llama_init_from_model(llama_model_load_from_file(path, llama_model_default_params()), params);
}

/* Packs texts into batches of up to `batch_tokens`. Its attention costs the square of a batch, not of a text. */
void embed(struct llama_context *context, const char **texts, int count, int batch_tokens, float *out) {
    const struct llama_model *model = llama_get_model(context);
    const int width = llama_model_n_embd(model);
    struct llama_batch batch = llama_batch_init(MOST_TOKENS, 0, 1);
    llama_token ids[MOST_TOKENS];
    for (int text = 0, packed = 0; text <= count; text++) {
        const int length = text == count ? 0 : llama_tokenize(
            llama_model_get_vocab(model), texts[text], strlen(texts[text]), ids, MOST_TOKENS, true, true);
        if (length < 0) abort();
        if (packed && (text == count || packed == MOST_TEXTS || batch.n_tokens + length > batch_tokens)) {
            if (llama_encode(context, batch)) abort();
            for (int each = 0; each < packed; each++, out += width)
                memcpy(out, llama_get_embeddings_seq(context, each), width * sizeof(float));
            batch.n_tokens = packed = 0;
        }
        for (int position = 0; position < length; position++) {
            const int row = batch.n_tokens++;
            batch.token[row] = ids[position], batch.pos[row] = position;
            batch.n_seq_id[row] = batch.logits[row] = 1, batch.seq_id[row][0] = packed;
        }
        packed++;
    }
    llama_batch_free(batch);
}
