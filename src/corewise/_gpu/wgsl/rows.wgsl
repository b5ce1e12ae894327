// What a workgroup does together to `width` floats of `x`, a tile at a time: norms, and the Hadamard rotation.

const WIDTH = {{ width }}u;
const TILE = {{ tile_floats }}u;
const THREADS = {{ threads }}u;

var<workgroup> tile: array<f32, TILE + TILE / 32u>;

// A gap after every 32 spreads strided reads over the memory's banks.
fn slot(index: u32) -> u32 { return index + index / 32u; }

fn four_of_tile(index: u32) -> vec4<f32> {
    let first = slot(index);
    return vec4(tile[first], tile[first + 1u], tile[first + 2u], tile[first + 3u]);
}

// Sixteen threads each add up one lane of a CPU's vectors.
% for name, term in [("sum", "add(total, value)"), ("sum_of_squares", "mad(value, value, total)")]
fn {{ name }}(thread: u32, start: u32, mean: f32) -> f32 {
    var total = 0.0;
    for (var first = 0u; first < WIDTH; first += TILE) {
        % for index in strided(tile_floats)
        if {{ index }} < TILE {
            tile[{{ index }}] = select(0.0, sub(x[start + first + {{ index }}], mean), first + {{ index }} < WIDTH);
        }
        % endfor
        workgroupBarrier();
        if thread < 16u {
            for (var index = thread; index < TILE; index += 128u) {
                % for offset in range(0, 128, 16)
                { let value = tile[index + {{ offset }}u]; total = {{ term }}; }
                % endfor
            }
        }
        workgroupBarrier();
    }
    if thread < 16u { tile[thread] = total; }
    workgroupBarrier();
    total = {{ lane_sum("tile") }};
    workgroupBarrier();
    return total;
}
% endfor

struct Moments { mean: f32, inverse_deviation: f32 }

fn moments_of(thread: u32, start: u32) -> Moments {
    var moments = Moments(0.0, 1.0);
    % if norm_spec.subtract_mean
    moments.mean = div(sum(thread, start, 0.0), f32(WIDTH));
    % endif
    % if norm_spec.eps
    let variance = div(sum_of_squares(thread, start, moments.mean), f32(WIDTH));
    moments.inverse_deviation = div(1.0, root(add(variance, {{ norm_spec.eps }})));
    % endif
    return moments;
}

fn standardized(value: f32, moments: Moments) -> f32 {
    return mul(sub(value, moments.mean), moments.inverse_deviation);
}

% if block
// Rotates each block of the tile. A thread takes up to sixteen floats through four levels in registers.
fn hadamard(thread: u32) {
    % for stride, count in [(1, 16), (16, block // 16)] if count > 1
    workgroupBarrier();
    for (var task = thread; task < TILE / {{ count }}u; task += THREADS) {
        let first = task / {{ stride }}u * {{ stride * count }}u + task % {{ stride }}u;
        % for i in range(count)
        var v{{ i }} = tile[slot(first + {{ i * stride }}u)];
        % endfor
        % for bit in (1, 2, 4, 8) if bit < count
        % for i in range(count) if i // bit % 2 == 0
        { let a = v{{ i }}; v{{ i }} = add(a, v{{ i + bit }}); v{{ i + bit }} = sub(a, v{{ i + bit }}); }
        % endfor
        % endfor
        % for i in range(count)
        tile[slot(first + {{ i * stride }}u)] = v{{ i }};
        % endfor
    }
    % endfor
    workgroupBarrier();
}
% endif
