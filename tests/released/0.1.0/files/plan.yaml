rules:
  enabled: true
  fp8debug:
    version: 1
    rules:
    - rule: Quantize
      layers: '^(head)$'
      recipe: mxfp8
    - rule: Quantize
      layers: '^(blocks@0)$'
      recipe: mxfp8
    - rule: Quantize
      layers: '^(blocks@1)$'
      recipe: nvfp4
    - rule: Quantize
      layers: '^(head\#1)$'
      recipe: null
