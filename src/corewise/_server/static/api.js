// The server's routes. Every URL is relative, so the page also works under a proxy's prefix.

export class ApiError extends Error {
  constructor(message, code = null) {
    super(message);
    this.code = code;
  }
}

export async function listModels(key, signal) {
  const response = await request("v1/models", key, { signal });
  return (await response.json()).data;
}

/** Yields a chat completion's chunks. A stream that ends early is an error, not a short answer. */
export async function* streamChat(fields, key, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  const response = await request("v1/chat/completions", key, { method: "POST", body, signal });
  for await (const line of lines(response.body)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ApiError(chunk.error.message, chunk.error.code);
    yield chunk;
  }
  throw new ApiError("The connection was lost before the answer ended.");
}

async function request(url, key, options) {
  if (/[^!-~]/.test(key)) throw keyError(key); // fetch would refuse the header as if the server were down
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(url, { ...options, headers }).catch(() => {
    throw new ApiError("The server cannot be reached. Check that it is running.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw keyError(key);
  const refusal = await response.json().catch(() => null); // a proxy's errors are not JSON
  const fallback = `The server answered ${response.status} ${response.statusText}`.trim() + ".";
  throw new ApiError(refusal?.error?.message ?? fallback, refusal?.error?.code);
}

function keyError(key) {
  return new ApiError(key ? "That API key was not accepted." : "This server needs an API key.", "invalid_api_key");
}

/** Whole lines, until the stream ends or breaks. */
async function* lines(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const whole = (unfinished + value).split("\n");
    unfinished = whole.pop();
    yield* whole;
  }
}
