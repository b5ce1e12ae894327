// Float arithmetic that rounds as the CPU's does.
//
// A last bit that differs can flip an activation's int8 code, and a few layers later the two devices have
// independent rounding noise. WGSL promises too little to prevent that: it may fuse or reorder operations,
// and `fma`, `/`, `sqrt` and `exp` are inexact. So kernels compute floats only with these functions.

struct Batch { tokens: u32, zero: u32 }
var<uniform> batch: Batch;

const MAGIC = 12582912.0 + 127.0;
const TINY = {{ TINY }};

// The compiler cannot know that this changes nothing, so it moves no operation across it.
fn fenced(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ batch.zero); }

fn add(a: f32, b: f32) -> f32 { return fenced(a + b); }
fn sub(a: f32, b: f32) -> f32 { return fenced(a - b); }
fn mul(a: f32, b: f32) -> f32 { return fenced(a * b); }

% if has_fma
fn mad(a: f32, b: f32, c: f32) -> f32 { return fenced(fma(a, b, c)); }
% else
// A rounded sum and its exact error (Knuth's TwoSum).
fn two_sum(a: f32, b: f32) -> vec2<f32> {
    let sum = add(a, b);
    let of_b = sub(sum, a);
    return vec2(sum, add(sub(a, sub(sum, of_b)), sub(b, of_b)));
}

// Two halves of twelve bits, whose products are exact.
fn halves(x: f32) -> vec2<f32> {
    let high = bitcast<f32>(bitcast<u32>(x) & 0xFFFFF000u);
    return vec2(high, sub(x, high));
}

// A fused multiply-add from Dekker's exact product and a sum rounded to odd (Boldo and Melquiond).
fn mad(a: f32, b: f32, c: f32) -> f32 {
    let p = halves(a);
    let q = halves(b);
    let product = mul(a, b);
    let high = two_sum(c, product);
    let low = two_sum(high.y, add(add(add(sub(p.x * q.x, product), p.x * q.y), p.y * q.x), p.y * q.y));
    let bits = bitcast<u32>(low.x);
    let truncated = bits - ((bits ^ bitcast<u32>(low.y)) >> 31u);
    return add(high.x, select(bitcast<f32>(truncated | 1u), low.x, low.y == 0.0));
}
% endif

// Newton's method corrects the last bits of a quotient, and of a root.
fn div(a: f32, b: f32) -> f32 {
    let guess = fenced(1.0 / b);
    let inverse = mad(mad(-b, guess, 1.0), guess, guess);
    let quotient = mul(a, inverse);
    return mad(mad(-b, quotient, a), inverse, quotient);
}

fn root(x: f32) -> f32 {
    let guess = fenced(sqrt(x));
    let slope = fenced(0.5 / guess);
    let closer = mad(mad(-guess, guess, x), slope, guess);
    return mad(mad(-closer, closer, x), slope, closer);
}

// These two follow `jit.exp` and `jit.rough_exp`.
fn exponential(power: f32) -> f32 {
    let x = clamp(power, -88.0, 88.0);
    let shifted = mad(x, {{ LOG2_E }}, MAGIC);
    let exponent = sub(shifted, MAGIC);
    let rest = mad(exponent, {{ -LN2_LOW }}, mad(exponent, {{ -LN2_HIGH }}, x));
    return mul({{ horner("rest", EXP_SERIES) }}, bitcast<f32>(bitcast<u32>(shifted) << 23u));
}

fn rough_exponential(power: f32) -> f32 {
    let x = max(power, -88.0);
    let shifted = mad(x, {{ LOG2_E }}, MAGIC);
    let rest = mad(x, {{ LOG2_E }}, sub(MAGIC, shifted));
    return mul({{ horner("rest", ROUGH_EXP_SERIES) }}, bitcast<f32>(bitcast<u32>(shifted) << 23u));
}

// Symmetric int8. A magnitude is `abs(x)` as an integer, which orders the same but puts NaN above all.
fn magnitude(x: f32) -> u32 { return bitcast<u32>(x) & 0x7FFFFFFFu; }
fn byte_scale(largest: u32) -> f32 { return mul(bitcast<f32>(max(largest, magnitude(TINY))), {{ 1 / 127 }}); }
fn to_byte(x: f32, inverse: f32) -> u32 { return bitcast<u32>(i32(round(mul(x, inverse)))) & 255u; }

fn to_bytes(x: vec4<f32>, inverse: f32) -> u32 {
    let low = to_byte(x.x, inverse) | (to_byte(x.y, inverse) << 8u);
    return low | (to_byte(x.z, inverse) << 16u) | (to_byte(x.w, inverse) << 24u);
}
