// The online softmax over the states that `attention` has left, in order, for one head of one token.
// Where a context has more segments than `states` holds, `running` carries the result to the next round.

struct Place { position: u32, first_key: u32, last_key: u32, table_start: i32, rope_stage: u32 }
struct Segments { first: u32, count: u32 }

var<uniform> segments: Segments;
var<storage> places: array<Place>;
var<storage> states: array<f32>;
var<storage> sinks: array<f32>;
var<storage, read_write> running: array<vec2<f32>>;  // [token, head, (16 sums, output)], each with the maximum
var<storage, read_write> out: array<f32>;

const THREADS = {{ threads }}u;
const ENTRIES = 16u + {{ heads.padded_dim }}u;

var<workgroup> sums: array<f32, 16>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = id.y;
    if token >= batch.tokens { return; }
    let row = token * {{ heads.num_heads }}u + id.x;
    let all = places[token].last_key / 256u - places[token].first_key / 256u + 1u;
    if segments.first >= all { return; }

    for (var entry = thread; entry < ENTRIES; entry += THREADS) {
        var merged = select(running[row * ENTRIES + entry], vec2(0.0, -3e38), segments.first == 0u);
        for (var segment = 0u; segment < min(segments.count, all - segments.first); segment++) {
            let state = (row * segments.count + segment) * (1u + ENTRIES);
            let maximum = max(states[state], merged.y);
            let added = mul(states[state + 1u + entry], exponential(sub(states[state], maximum)));
            merged = vec2(mad(merged.x, exponential(sub(merged.y, maximum)), added), maximum);
        }
        running[row * ENTRIES + entry] = merged;
        if entry < 16u { sums[entry] = merged.x; }
    }
    workgroupBarrier();

    for (var entry = thread; entry < 16u + {{ heads.head_dim }}u; entry += THREADS) {
        if entry < 16u { continue; }
        let merged = running[row * ENTRIES + entry];
        var denominator = {{ lane_sum("sums") }};
        % if sinks
        denominator = add(denominator, exponential(sub(sinks[id.x], merged.y)));
        % endif
        out[row * {{ heads.head_dim }}u + entry - 16u] = mul(merged.x, div(1.0, denominator));
    }
}
