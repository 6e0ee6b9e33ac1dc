// Usage: node audit.mjs URL. Prints the outcome of each of graphql-http's audits.
import { auditServer } from "graphql-http";

const outcomes = await auditServer({ url: process.argv[2] });
console.log(JSON.stringify(outcomes.map(({ status, name, reason }) => ({ status, name, reason }))));
