// One layer's `int8` KV cache. In vectors of 16 bytes, one head's part of a page is
//
//     key scales    [token / 4]
//     value scales  [token / 4]
//     keys          [dimension / 16, token]       signed bytes
//     values        [token / 16, dimension]       bytes less `ZERO_POINT`, since probabilities are unsigned
//
// So in both of attention's products, neighbouring threads read neighbouring vectors.

struct Place { position: u32, first_key: u32, last_key: u32, table_start: i32, rope_stage: u32 }

var<storage> places: array<Place>;
var<storage> block_table: array<u32>;

const HEADS = {{ heads.num_heads }}u;
const KV_HEADS = {{ heads.num_kv_heads }}u;
const DIM = {{ heads.padded_dim }}u;
const PAGE = 64u;
const ZERO_POINT = 128u;
const VALUE_SCALES = PAGE / 4u;
const KEYS = 2u * VALUE_SCALES;
const VALUES = KEYS + 4u * DIM;

// The first vector of a head, in a logical page of a token's sequence.
fn page_of(place: Place, page: u32, kv_head: u32) -> u32 {
    return block_table[place.table_start + i32(page)] * {{ page_bytes // 16 }}u + kv_head * (VALUES + 4u * DIM);
}

// Rotate-half RoPE pairs a channel with this one, or with itself if it does not turn.
const PAIRS = {{ rope_pairs }}u;
const DISTANCE = {{ params.rope_distance or rope_pairs }}u;

fn partner_of(channel: u32) -> u32 {
    if channel < PAIRS { return channel + DISTANCE; }
    return select(channel, channel - DISTANCE, channel >= DISTANCE && channel < DISTANCE + PAIRS);
}

fn turned(own: f32, partner: f32, cosine: f32, sine: f32, is_first: bool) -> f32 {
    return add(mul(own, cosine), mul(partner, select(sine, -sine, is_first)));
}
