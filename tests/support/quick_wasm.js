// A trace processor lives for a few queries, and optimising its code would take most of that time.
require("v8").setFlagsFromString("--no-wasm-tier-up --no-wasm-dynamic-tiering --wasm-lazy-validation");
