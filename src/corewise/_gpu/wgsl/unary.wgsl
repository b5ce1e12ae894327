// The `UnaryOp`s, under their own names. Each follows its namesake in `_kernels/elementwise.py`.

fn gated_by(x: f32, logit: f32) -> f32 { return div(x, add(1.0, exponential(-logit))); }
fn times(x: f32, factor: f32) -> f32 { return mul(x, factor); }
fn plus(x: f32, addend: f32) -> f32 { return add(x, addend); }
fn at_least(x: f32, bound: f32) -> f32 { return select(x, bound, x < bound); }
fn at_most(x: f32, bound: f32) -> f32 { return select(x, bound, x > bound); }
fn sigmoid(x: f32) -> f32 { return select(gated_by(1.0, x), x, magnitude(x) > 0x7F800000u); }
fn silu(x: f32) -> f32 { return gated_by(x, x); }
fn relu(x: f32) -> f32 { return at_least(x, 0.0); }
fn relu2(x: f32) -> f32 { return mul(relu(x), x); }
fn quick_gelu(x: f32) -> f32 { return gated_by(x, mul(1.702, x)); }

fn gelu_tanh(x: f32) -> f32 {
    return gated_by(x, mul({{ (8 / PI) ** 0.5 }}, mad(mul(mul(0.044715, x), x), x, x)));
}

fn gelu(x: f32) -> f32 {
    let z = mul(abs(x), {{ 0.5 ** 0.5 }});
    let t = div(1.0, mad(z, {{ ERFC_RATE }}, 1.0));
    let tail = mul(mul(mul(0.5, t), {{ horner("t", ERFC_POLYNOMIAL[::-1]) }}), exponential(mul(-z, z)));
    return mul(x, select(sub(1.0, tail), tail, x < 0.0));
}

fn soft_cap(score: f32, cap: f32, inverse: f32) -> f32 {
    let x = mul(score, inverse);
    let square = mul(x, x);
    let decay = exponential(-2.0 * abs(x));
    let series = mul(x, {{ horner("square", [1.0, -1 / 3, 2 / 15, -17 / 315]) }});
    let quotient = div(sub(1.0, decay), add(1.0, decay));
    return mul(select(series, select(quotient, -quotient, x < 0.0), square >= 0.04), cap);
}
