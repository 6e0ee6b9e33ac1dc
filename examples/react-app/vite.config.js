// The client is linked from this repository, so it must be told to use this folder's React.
export default { resolve: { dedupe: ["react"] } };
