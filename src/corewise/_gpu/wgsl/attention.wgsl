// Attention of one token over one segment of 256 keys, for a few query heads of one GQA group: its *rows*.
// Each leaves a softmax state in `states`, for `merge_segments`.

% include "unary.wgsl"
% include "pages.wgsl"

struct Segments { first: u32, count: u32 }  // counted from the first that a token sees

var<uniform> segments: Segments;
var<storage> queries: array<vec4<u32>>;
var<storage> query_scales: array<f32>;
var<storage> cache: array<vec4<u32>>;
var<storage> slopes: array<f32>;
var<storage> float_queries: array<f32>;
var<storage> bias_pages: array<f32>;  // [RoPE stage, kv head, dimension, token]
var<storage> page_angles: array<f32>;  // [logical page, RoPE stage, (cos, sin), pair]
var<storage, read_write> states: array<f32>;  // [token, head, segment, (maximum, 16 sums, output)]

const ROWS = {{ rows }}u;
const GROUP = HEADS / KV_HEADS;
const SLICES = (GROUP + ROWS - 1u) / ROWS;
const SEGMENT = 256u;
const PAGES = SEGMENT / PAGE;
const STATE = 17u + DIM;

var<workgroup> maxima: array<atomic<u32>, ROWS>;
var<workgroup> probabilities: array<f32, ROWS * SEGMENT>;
var<workgroup> value_scales: array<f32, SEGMENT>;
// For each row and page: the largest scaled probability, their codes, and the sum of those.
var<workgroup> tops: array<atomic<u32>, ROWS * PAGES>;
var<workgroup> codes: array<u32, ROWS * SEGMENT / 4u>;
var<workgroup> totals: array<atomic<u32>, ROWS * PAGES>;
% if bias_pages
var<workgroup> turned_back: array<f32, PAGES * ROWS * DIM>;
% endif

// Floats as integers of the same order, all above zero.
fn ordered(x: f32) -> u32 { return bitcast<u32>(x) ^ (bitcast<u32>(bitcast<i32>(x) >> 31u) | 0x80000000u); }
fn unordered(x: u32) -> f32 { return bitcast<f32>(x ^ (bitcast<u32>(bitcast<i32>(~x) >> 31u) | 0x80000000u)); }

// The block table has no entry for a page that the token does not see. Another stands in, and is masked.
fn seen(place: Place, page: u32) -> u32 { return clamp(page, place.first_key / PAGE, place.last_key / PAGE); }

fn top_of(row_page: u32) -> f32 { return max(bitcast<f32>(atomicLoad(&tops[row_page])), TINY); }

@compute @workgroup_size(SEGMENT)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = id.z;
    if token >= batch.tokens { return; }
    let place = places[token];
    let segment = place.first_key / SEGMENT + segments.first + id.x;
    if segment * SEGMENT > place.last_key { return; }
    let kv_head = id.y / SLICES;
    let first_head = kv_head * GROUP + min(id.y % SLICES * ROWS, GROUP - ROWS);  // the last two may overlap
    let first_row = token * HEADS + first_head;
    if thread < ROWS * PAGES {
        atomicStore(&maxima[thread / PAGES], 0u);
        atomicStore(&tops[thread], 0u);
        atomicStore(&totals[thread], 0u);
    }
    workgroupBarrier();

    // A thread scores one key.
    let key = segment * SEGMENT + thread;
    let is_visible = key >= place.first_key && key <= place.last_key;
    let page = page_of(place, seen(place, key / PAGE), kv_head);
    let lane = thread % PAGE;
    let key_scale = bitcast<f32>(cache[page + lane / 4u][lane % 4u]);
    let value_scale = select(0.0, bitcast<f32>(cache[page + VALUE_SCALES + lane / 4u][lane % 4u]), is_visible);
    value_scales[thread] = value_scale;
    % for row in range(rows)
    var sum{{ row }} = 0;
    % endfor
    % for step in range(heads.padded_dim // 16)
    {
        let keys = cache[page + KEYS + {{ step }}u * PAGE + lane];
        % for row in range(rows)
        let query{{ row }} = queries[(first_row + {{ row }}u) * (DIM / 16u) + {{ step }}u];
        sum{{ row }} = sum{{ row }}{% for word in "xyzw" %} + dot4I8Packed(keys.{{ word }}, query{{ row }}.{{ word }}){% endfor %};
        % endfor
    }
    % endfor

    % if bias_pages
    // RoPE is relative, so a query turned back by a page's first position can meet the first page's key bias.
    let stage = place.rope_stage % {{ rope_stages }}u;
    for (var index = thread; index < PAGES * ROWS * DIM; index += SEGMENT) {
        let query = (first_row + index / DIM % ROWS) * DIM;
        let channel = index % DIM;
        var value = float_queries[query + channel];
        % if page_angles
        let partner = partner_of(channel);
        if partner != channel {
            let origin = seen(place, segment * PAGES + index / (ROWS * DIM));
            let pair = (origin * {{ rope_stages }}u + stage) * 2u * PAIRS + min(channel, partner);
            let other = float_queries[query + partner];
            value = turned(value, other, page_angles[pair], -page_angles[pair + PAIRS], channel < partner);
        }
        % endif
        turned_back[index] = value;
    }
    workgroupBarrier();
    % for row in range(rows)
    var of_bias{{ row }} = 0.0;
    % endfor
    for (var channel = 0u; channel < DIM; channel++) {
        let bias = bias_pages[((stage * KV_HEADS + kv_head) * DIM + channel) * PAGE + lane];
        % for row in range(rows)
        of_bias{{ row }} = mad(bias, turned_back[(thread / PAGE * ROWS + {{ row }}u) * DIM + channel], of_bias{{ row }});
        % endfor
    }
    % endif

    % for row in range(rows)
    var score{{ row }} = mul(mul(f32(sum{{ row }}), key_scale), query_scales[first_row + {{ row }}u]);
    % if bias_pages
    score{{ row }} = mad(of_bias{{ row }}, {{ params.scale | float }}, score{{ row }});
    % endif
    % if params.soft_cap
    score{{ row }} = {{ unary([("soft_cap", params.soft_cap)], "score%d" % row) }};
    % endif
    % if slopes
    score{{ row }} = mad(f32(i32(key) - i32(place.position)), slopes[first_head + {{ row }}u], score{{ row }});
    % endif
    atomicMax(&maxima[{{ row }}], select(0u, ordered(score{{ row }}), is_visible));
    % endfor
    workgroupBarrier();

    % for row in range(rows)
    {
        let odds = rough_exponential(sub(score{{ row }}, unordered(atomicLoad(&maxima[{{ row }}]))));
        let probability = select(0.0, odds, is_visible);
        probabilities[{{ row }}u * SEGMENT + thread] = probability;
        atomicMax(&tops[{{ row }}u * PAGES + thread / PAGE], magnitude(mul(probability, value_scale)));
    }
    % endfor
    workgroupBarrier();

    // Probabilities times their values' scales become bytes, with a scale for each page.
    for (var word = thread; word < ROWS * SEGMENT / 4u; word += SEGMENT) {
        let scaled = vec4(
            % for i in range(4)
            mul(probabilities[4u * word + {{ i }}u], value_scales[4u * word % SEGMENT + {{ i }}u]),
            % endfor
        );
        let four = to_bytes(scaled, div(255.0, top_of(4u * word / PAGE)));
        codes[word] = four;
        atomicAdd(&totals[4u * word / PAGE], dot4U8Packed(four, 0x01010101u));
    }
    if thread < 16u * ROWS {
        let row = thread / 16u;
        let state = ((first_row + row) * segments.count + id.x) * STATE;
        var total = 0.0;
        % for offset in range(0, 256, 16)
        total = add(total, probabilities[row * SEGMENT + {{ offset }}u + thread % 16u]);
        % endfor
        states[state + 1u + thread % 16u] = total;
        if thread % 16u == 0u { states[state] = unordered(atomicLoad(&maxima[row])); }
    }
    workgroupBarrier();

    // A thread sums one dimension of one row's values.
    for (var index = thread; index < ROWS * DIM; index += SEGMENT) {
        let row = index / DIM;
        var output = 0.0;
        % for page in range(4)
        {
            let values = page_of(place, seen(place, segment * PAGES + {{ page }}u), kv_head) + VALUES + index % DIM;
            let row_page = row * PAGES + {{ page }}u;
            var sum = 0u;
            % for step in range(4)
            let values{{ step }} = cache[values + {{ step }}u * DIM];
            % for word in range(4)
            sum += dot4U8Packed(values{{ step }}[{{ word }}], codes[16u * row_page + {{ 4 * step + word }}u]);
            % endfor
            % endfor
            let exact = i32(sum) - i32(ZERO_POINT * atomicLoad(&totals[row_page]));
            output = mad(f32(exact), mul(top_of(row_page), {{ 1 / 255 }}), output);
        }
        % endfor
        states[((first_row + row) * segments.count + id.x) * STATE + 17u + index % DIM] = output;
    }
}
