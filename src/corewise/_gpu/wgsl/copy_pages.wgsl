// Copies whole pages within one buffer. A thread makes every copy of one vector, so their order holds.

var<storage> copies: array<vec2<u32>>;  // (source, destination), as many as the batch has "tokens"
var<storage, read_write> cache: array<vec4<u32>>;

const VECTORS = {{ page_bytes // 16 }}u;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= VECTORS { return; }
    for (var index = 0u; index < batch.tokens; index++) {
        cache[copies[index].y * VECTORS + id.x] = cache[copies[index].x * VECTORS + id.x];
    }
}
