// out[token, out_start:] = epilogue(weights @ x[token] + bias) + residual[token], on the CPU's own layouts.
//
// A workgroup has a few panels and a few tokens. A thread has a *quad*, the four rows of a panel that one
// 16-byte load reaches, and every `SPLITS`-th group of their weights. Sums are integers, so any order will do.

% include "unary.wgsl"

var<storage> x: array<vec4<u32>>;
var<storage> x_scales: array<f32>;
var<storage> codes: array<vec4<u32>>;
var<storage> grids: array<u32>;
var<storage> scales: array<f32>;
var<storage> bias: array<f32>;
var<storage> residual: array<f32>;
var<storage, read_write> out: array<f32>;

const THREADS = {{ tiling.threads }}u;
const TOKENS = {{ tiling.tokens }}u;
const PANELS = {{ tiling.panels }}u;
const ROWS = 16u * PANELS;
const QUADS = 4u * PANELS;
const SPLITS = THREADS / QUADS;
const GROUPS = {{ groups }}u;
const OUTPUTS = ROWS / {{ epilogue.panels }}u;

var<workgroup> sums: array<atomic<i32>, TOKENS * ROWS>;

fn dots(weights: vec4<u32>, inputs: u32) -> vec4<i32> {
    return vec4({% for row in "xyzw" %}dot4I8Packed(weights.{{ row }}, inputs), {% endfor %});
}

fn product(first_token: u32, token: u32, first_row: u32, row: u32) -> f32 {
    let sum = f32(atomicLoad(&sums[token * ROWS + row]));
    let result = mul(mul(sum, scales[first_row + row]), x_scales[first_token + token]);
    return {{ "add(result, bias[first_row + row])" if bias else "result" }};
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first_token = id.x * TOKENS;
    if first_token >= batch.tokens { return; }
    for (var index = thread; index < TOKENS * ROWS; index += THREADS) { atomicStore(&sums[index], 0); }
    workgroupBarrier();
    let quad = thread % QUADS;
    let panel = id.y * PANELS + quad / 4u;
    % for token in range(tiling.tokens)
    var sum{{ token }} = vec4(0);
    % endfor
    for (var group = thread / QUADS; group < GROUPS; group += SPLITS) {
        let block = panel * GROUPS + group;
        % for line in range(bits)
        let line{{ line }} = codes[(block * {{ bits }}u + {{ line }}u) * 4u + quad % 4u];
        % endfor
        % if bits == 8
        let scale = vec4(1u);
        let offset = vec4(0u);
        % else
        // Two-level quantization. No byte of a word overflows, so one multiply and add serves four codes.
        let params = vec4(grids[block * 4u + quad % 4u]) >> vec4(0u, 8u, 16u, 24u);
        let scale = (params & vec4(15u)) + 1u;
        let zero_point = (params >> vec4(4u)) & vec4(15u);
        let offset = ({{ OFFSET_BASE }}u - {{ 2 ** (bits - 1) }}u * scale + 4u * zero_point) * 0x01010101u;
        % endif
        % for fields in steps
        let codes{{ loop.index0 }} = vec4(0u)
            {%- for line, shift, mask in fields %} | ((line{{ line }} {{ ">>" if shift >= 0 else "<<" }} vec4({{ shift | abs }}u)) & vec4({{ mask * 0x01010101 }}u)){% endfor %};
        let weights{{ loop.index0 }} = (codes{{ loop.index0 }} * scale + offset) ^ vec4(0x80808080u);
        % endfor
        % for token in range(tiling.tokens)
        % for half in range(2)
        {
            let inputs = x[((first_token + {{ token }}u) * GROUPS + group) * 2u + {{ half }}u];
            % for word in range(4)
            sum{{ token }} += dots(weights{{ 4 * half + word }}, inputs[{{ word }}]);
            % endfor
        }
        % endfor
        % endfor
    }
    % for token in range(tiling.tokens)
    % for row in range(4)
    atomicAdd(&sums[{{ token }}u * ROWS + 4u * quad + {{ row }}u], sum{{ token }}[{{ row }}]);
    % endfor
    % endfor
    workgroupBarrier();

    for (var index = thread; index < min(TOKENS, batch.tokens - first_token) * OUTPUTS; index += THREADS) {
        let token = index / OUTPUTS;
        let output = index % OUTPUTS;
        let column = id.y * OUTPUTS + output;
        if column >= {{ outputs }}u { continue; }
        % if epilogue.gate is none
        var value = {{ unary(epilogue.unary_ops, "product(first_token, token, id.y * ROWS, output)") }};
        % else
        let row = output / 16u * 32u + output % 16u;  // gate and up alternate panel by panel
        let gate = product(first_token, token, id.y * ROWS, row);
        let up = product(first_token, token, id.y * ROWS, row + 16u);
        var value = mul({{ unary(epilogue.gate, "gate") }}, {{ unary(epilogue.unary_ops, "up") }});
        % endif
        let place = (first_token + token) * {{ out_stride }}u + {{ out_start }}u + column;
        % if epilogue.multiplies
        value = mul(value, out[place]);
        % elif residual
        value = add(value, residual[place]);
        % endif
        out[place] = value;
    }
}
