data: {source: digits}
model: {name: mlp, args: {hidden: [4]}}
training: {epochs: 1}
run: {threads: 1, device: cpu}
