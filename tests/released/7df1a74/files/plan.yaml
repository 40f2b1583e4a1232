rules:
  enabled: true
  fp8debug:
    version: 1
    rules:
    - rule: Quantize
      layers: '^(head)$'
      recipe: mxfp8
    - rule: Quantize
      layers: '^(blocks@0)(#\d+)?$'
      recipe: mxfp8
    - rule: Quantize
      layers: '^(blocks@1)(#\d+)?$'
      recipe: nvfp4
    - rule: Quantize
      layers: '^(head\#1)$'
      recipe: null
