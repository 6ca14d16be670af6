// Calls the server with the API key, and reads its streams of events.

/** Holds the server's refusal. Without one, the code is "proxy" for another's refusal, or else "unreachable". */
export class ServerError extends Error {
  /**
   * @param {string} code
   * @param {string} message
   */
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

export class Server {
  apiKey = "";

  /**
   * Yields each event of a stream, until `[DONE]`. Any other end raises a `ServerError`.
   *
   * EventSource would not do, since it can send neither a key nor a body.
   * @param {string} path It is relative, so that the page also works behind a proxy that adds a prefix.
   * @param {AbortSignal} signal
   * @param {object} [body]
   * @returns {AsyncGenerator<any>}
   */
  async *events(path, signal, body) {
    try {
      const response = await fetch(path, {
        method: body ? "POST" : "GET",
        headers: this.#headers(),
        body: body && JSON.stringify(body, withWholeCharacters),
        cache: "no-store",
        signal,
      });
      if (!response.ok || !response.body) {
        throw await refusalIn(response);
      }
      for await (const data of eventData(response.body)) {
        if (data === "[DONE]") {
          return;
        }
        const event = JSON.parse(data);
        if (event.error) {
          throw new ServerError(event.error.code, event.error.message);
        }
        yield event;
      }
    } catch (error) {
      if (error instanceof ServerError) {
        throw error;
      }
    }
    throw new ServerError("unreachable", "the server does not answer; its log may say why");
  }

  #headers() {
    // A header holds bytes, and the server expects those of UTF-8. A proxy's own login may need `Authorization`.
    const keyBytes = String.fromCharCode(...new TextEncoder().encode(this.apiKey));
    return { "content-type": "application/json", "x-api-key": keyBytes };
  }
}

/**
 * Replaces any half of a surrogate pair in a string, which the server would refuse in every later request.
 * @param {string} name
 * @param {unknown} value
 */
function withWholeCharacters(name, value) {
  return typeof value === "string" ? value.toWellFormed() : value;
}

/** @param {Response} response */
async function refusalIn(response) {
  const body = await response.json().catch(() => null); // A proxy may have answered with a page of its own.
  if (body?.error?.message) {
    return new ServerError(body.error.code, body.error.message);
  }
  return new ServerError("proxy", `the request got the HTTP status ${response.status}`);
}

/**
 * Yields the data of each server-sent event. The server puts that on one line.
 * @param {ReadableStream<Uint8Array<ArrayBuffer>>} stream
 */
async function* eventData(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unfinishedLine + piece.value).split("\n");
    unfinishedLine = lines.pop() ?? "";
    for (const line of lines) {
      if (line.startsWith("data: ")) {
        yield line.slice("data: ".length);
      }
    }
  }
}
