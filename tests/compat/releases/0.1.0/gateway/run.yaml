name: gateway
dir: data
engine: {kind: sim, args: {replies: ["4", "5"]}}
runners: {count: 1}
gateway: {port: 0}
pipeline: {archive_every: 3600}
