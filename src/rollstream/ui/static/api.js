// Requests to the dashboard's server.

const TIMEOUT_MS = 8000;

// Return a route's JSON. `query` maps a name to a value or a list of them, and an empty value is left out.
// A request that fails throws an error whose `state` is what the page should call the run meanwhile.
export async function get(path, query = {}, timeout = TIMEOUT_MS) {
  const pairs = Object.entries(query).flatMap(([name, values]) => [values].flat().map((value) => [name, value]));
  const search = new URLSearchParams(
    pairs.filter(([, value]) => value !== "" && value !== null && value !== undefined),
  );
  let response, body;
  try {
    response = await fetch(`api/${path}?${search}`, { signal: AbortSignal.timeout(timeout) });
    body = await response.json();
  } catch {
    body = {
      error:
        response?.status >= 400
          ? `the dashboard's server failed with ${response.status}`
          : "the dashboard's server does not answer",
    };
  }
  if (body.error) throw Object.assign(new Error(body.error), { state: body.state ?? "unreachable" });
  return body;
}

// The time allowed for a request whose work grows with the run or with a group.
export const LONG_TIMEOUT_MS = 60_000;

// Wrap an async function so that one call runs at a time. Calls that come meanwhile become one, which follows it.
export function oneAtATime(work) {
  let running = false;
  let again = false;
  return async () => {
    again = true;
    if (running) return;
    running = true;
    try {
      while (again) {
        again = false;
        await work();
      }
    } finally {
      running = false;
    }
  };
}
