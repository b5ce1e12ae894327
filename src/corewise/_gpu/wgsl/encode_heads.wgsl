// QK-norm, RoPE and int8 for one head of one token: a query goes to `queries`, a key or value to the cache.

% include "rows.wgsl"
% include "pages.wgsl"

var<storage> x: array<f32>;
var<storage> angles: array<f32>;  // [token, (cos, sin), pair]
var<storage> temperatures: array<f32>;  // [token], which multiply the queries
var<storage> query_norm: array<f32>;
var<storage> key_norm: array<f32>;
var<storage> key_bias: array<f32>;
var<storage, read_write> queries: array<u32>;
var<storage, read_write> query_scales: array<f32>;
var<storage, read_write> float_queries: array<f32>;
var<storage, read_write> cache: array<atomic<u32>>;  // four tokens' values share a word

const QUERY = 0u;
const KEY = 1u;
const VALUE = 2u;

var<workgroup> largest: atomic<u32>;

struct Head { kind: u32, index: u32, token: u32, start: u32, moments: Moments }

fn channel_of(head: Head, channel: u32) -> f32 {
    var value = standardized(x[head.start + channel], head.moments);
    % if temperatures
    if head.kind == QUERY { value = mul(value, temperatures[head.token]); }
    % endif
    % if query_norm
    if head.kind == QUERY { value = mul(value, query_norm[channel]); }
    % endif
    % if key_norm
    if head.kind == KEY { value = mul(value, key_norm[channel]); }
    % endif
    % if key_bias
    if head.kind == KEY { value = sub(value, key_bias[head.index * WIDTH + channel]); }
    % endif
    return value;
}

fn encoded(head: Head, channel: u32) -> f32 {
    if channel >= WIDTH { return 0.0; }
    let own = channel_of(head, channel);
    % if angles
    let partner = partner_of(channel);
    if head.kind != VALUE && partner != channel {
        let pair = head.token * 2u * PAIRS + min(channel, partner);
        return turned(own, channel_of(head, partner), angles[pair], angles[pair + PAIRS], channel < partner);
    }
    % endif
    return own;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = id.y;
    if token >= batch.tokens { return; }
    if thread == 0u { atomicStore(&largest, 0u); }
    workgroupBarrier();
    let kind = u32(id.x >= HEADS) + u32(id.x >= HEADS + KV_HEADS);
    let index = select((id.x - HEADS) % KV_HEADS, id.x, kind == QUERY);
    const STORED = HEADS + {{ params.qkv_parts | length - 1 }}u * KV_HEADS;  // values may be the raw keys
    let start = (token * STORED + select(id.x - KV_HEADS, id.x, id.x < STORED)) * WIDTH;
    var head = Head(kind, index, token, start, Moments(0.0, 1.0));
    % for kind in normed
    if kind == {{ kind | upper }} { head.moments = moments_of(thread, start); }
    % endfor

    let row = token * HEADS + index;
    for (var channel = thread; channel < TILE; channel += THREADS) {
        let value = encoded(head, channel);
        tile[slot(channel)] = value;
        % if float_queries
        if kind == QUERY && channel < DIM { float_queries[row * DIM + channel] = value; }
        % endif
    }
    if kind != VALUE { hadamard(thread); }
    var own_largest = 0u;
    for (var channel = thread; channel < DIM; channel += THREADS) {
        own_largest = max(own_largest, magnitude(tile[slot(channel)]));
    }
    atomicMax(&largest, own_largest);
    workgroupBarrier();
    let scale = byte_scale(atomicLoad(&largest));
    let inverse = div(1.0, scale);

    if kind == QUERY {
        if thread == 0u { query_scales[row] = mul(mul(scale, {{ 1 / block }}), {{ params.scale | float }}); }
        for (var word = thread; word < DIM / 4u; word += THREADS) {
            queries[row * DIM / 4u + word] = to_bytes(four_of_tile(4u * word), inverse);
        }
        return;
    }
    let page = page_of(places[token], places[token].position / PAGE, index);
    let key = places[token].position % PAGE;
    if thread == 0u { atomicStore(&cache[4u * page + (kind - KEY) * PAGE + key], bitcast<u32>(scale)); }
    if kind == KEY {
        for (var word = thread; word < DIM / 4u; word += THREADS) {
            let vector = page + KEYS + word / 4u * PAGE + key;
            atomicStore(&cache[4u * vector + word % 4u], to_bytes(four_of_tile(4u * word), inverse));
        }
        return;
    }
    for (var channel = thread; channel < DIM; channel += THREADS) {
        let word = 4u * (page + VALUES + key / 16u * DIM + channel) + key / 4u % 4u;
        let shift = key % 4u * 8u;
        atomicAnd(&cache[word], ~(255u << shift));
        atomicOr(&cache[word], (to_byte(tile[slot(channel)], inverse) ^ ZERO_POINT) << shift);
    }
}
