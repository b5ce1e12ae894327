// out[token, out_start:] = unary_ops(norm(x[token, x_start:])) + residual[token]. A workgroup has one head.

% include "unary.wgsl"
% include "rows.wgsl"

var<storage> x: array<f32>;
var<storage> weight: array<f32>;
var<storage> bias: array<f32>;
var<storage> residual: array<f32>;
var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let head = id.x * WIDTH;
    let token = id.y;
    if token >= batch.tokens { return; }
    let start = token * {{ x_stride }}u + {{ x_start }}u + head;
    let moments = moments_of(thread, start);
    for (var column = thread; column < WIDTH; column += THREADS) {
        let place = token * {{ out_stride }}u + {{ out_start }}u + head + column;
        var value = standardized(x[start + column], moments);
        % if weight
        value = mul(value, weight[{{ "" if shares_weight else "head + " }}column]);
        % endif
        % if bias
        value = add(value, bias[column]);
        % endif
        value = {{ unary(unary_ops, "value") }};
        % if residual
        value = {{ "mul" if multiplies else "add" }}(value, residual[place]);
        % endif
        out[place] = value;
    }
}
