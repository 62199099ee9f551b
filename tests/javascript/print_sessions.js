// Prints typing sessions as JSON lines, for test_javascript.py to apply with the server's code.
import { forSeeds, session } from "./typing.js";

forSeeds((random) => console.log(JSON.stringify(session(random))));
