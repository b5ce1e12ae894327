// A matmul's input: norm, channel scales, rotation, and int8 with one scale. A workgroup has one token.

% include "rows.wgsl"

var<storage> x: array<f32>;
var<storage> weight: array<f32>;
var<storage> bias: array<f32>;
var<storage> channels: array<f32>;
var<storage, read_write> rotated: array<vec4<f32>>;
var<storage, read_write> codes: array<u32>;
var<storage, read_write> scales: array<f32>;

const WORDS = {{ padded_width // 4 }}u;

var<workgroup> largest: atomic<u32>;

fn scaled_input(start: u32, column: u32, moments: Moments) -> f32 {
    var value = standardized(x[start + column], moments);
    % if weight
    value = mul(value, weight[column]);
    % endif
    % if bias
    value = add(value, bias[column]);
    % endif
    return select(0.0, mul(value, channels[column]), column < WIDTH);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = id.x;
    if token >= batch.tokens { return; }
    if thread == 0u { atomicStore(&largest, 0u); }
    let moments = moments_of(thread, token * WIDTH);
    var own_largest = 0u;
    for (var first = 0u; first < WIDTH; first += TILE) {
        % for index in strided(tile_floats)
        if {{ index }} < TILE { tile[slot({{ index }})] = scaled_input(token * WIDTH, first + {{ index }}, moments); }
        % endfor
        hadamard(thread);
        for (var word = thread; word < min(TILE / 4u, WORDS - first / 4u); word += THREADS) {
            let four = four_of_tile(4u * word);
            rotated[token * WORDS + first / 4u + word] = four;
            let pairs = max(vec2(magnitude(four.x), magnitude(four.y)), vec2(magnitude(four.z), magnitude(four.w)));
            own_largest = max(own_largest, max(pairs.x, pairs.y));
        }
        workgroupBarrier();
    }
    atomicMax(&largest, own_largest);
    workgroupBarrier();

    let scale = byte_scale(atomicLoad(&largest));
    let inverse = div(1.0, scale);
    if thread == 0u { scales[token] = scale; }
    // Each thread reads back only what it wrote itself.
    % for word in strided(padded_width // 4)
    if {{ word }} < WORDS { codes[token * WORDS + {{ word }}] = to_bytes(rotated[token * WORDS + {{ word }}], inverse); }
    % endfor
}
